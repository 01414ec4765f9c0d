"""What we know of native callables. Importing a module here adds its models to the table."""
