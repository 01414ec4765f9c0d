"""What is known of code before it runs: its instructions, its library, and what it can reach."""
