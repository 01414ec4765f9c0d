/* What running a program and building its memo share. */
#ifndef MAGPY_PROGRAM_H
#define MAGPY_PROGRAM_H

#include "native.h"

enum { STEP_CALL, STEP_CHECK, STEP_UNDO };
#define ARGUMENTS 2

/* The callables of primitives.c whose meaning is known here. */
enum {
    OPAQUE,
    IS_SAME,
    IS_EQUAL,
    HAS_TYPE,
    IS_PRESENT,
    IS_FALSY,
    IS_ROUTINE,
    ARE_DISTINCT,
    DIES_QUIETLY,
    MAKE_TUPLE,
    SIZE_OF,
    /* These look into their first argument. */
    ITEM_AT,
    DICT_ENTRY,
    CLASS_ENTRY,
    INHERITED_ENTRY,
    NATIVE_BASE,
    IS_SUBTYPE,
    TYPE_OF,
    INSTANCE_DICT,
    CELL_CONTENT,
    FIELD,
};

typedef struct {
    unsigned char kind, primitive;
    unsigned char outlives_guards; /* a step after the guards uses its result */
    int count;
    int first, last; /* of its arguments */
    int *operands;   /* the callable, then its arguments */
    _PyCFunctionFast fast;
} Step;

/* Operands index one array: the constants, the two arguments, then one result for each step. */
typedef struct {
    PyObject *constants; /* borrowed from the program */
    Step *steps;
    int *words;
    Py_ssize_t length, guards_end, commit, result;
} StepList;

static inline int
first_result(const StepList *list)
{
    return (int)PyTuple_GET_SIZE(list->constants) + ARGUMENTS;
}

/* A word of memory, and what it has to hold. With no address, it stands for the next Lookup. */
typedef struct {
    const void *address;
    uint64_t value;
} Watch;

typedef struct {
    PyObject *dict, *key, *value;
} Lookup;

/* Stands for the guards of a program that keep reading the same objects: see memo_builder.c.
   Only `kept` holds references. */
typedef struct {
    Py_ssize_t users;
    StepList rest; /* the early steps, a blank for each of `known`, then all that are left */
    int *origins; /* where each of those is in the whole program */
    PyObject **roots; /* what each early step has to give, or NULL */
    Watch *watches;
    Lookup *lookups;
    PyObject **known, **kept;
    PyObject **distinct; /* sorted: the operands that `distinct_step` has lost */
    int early_count, watch_count, known_count, kept_count, distinct_count, distinct_step;
} Memo;

/* How a step came out, in each of the runs that have been looked at. */
typedef struct {
    PyObject *result; /* never followed */
    uint64_t stamp;
    char has_same_result, has_same_stamp;
} Sighting;

/* A program's memo, and the way to the next. */
typedef struct {
    Memo *memo;
    Sighting *sightings;
    long runs; /* since the last memo was made or dropped */
    int setbacks, renewals;
} Memory;

/* step_list.c */
int decode_step_list(StepList *list, Py_ssize_t words);
void free_step_list(StepList *list);

/* memo.c */
int recall(const Memo *memo, PyObject **results);
int is_among_distinct(const Memo *memo, PyObject *object);
int compare_addresses(const void *first, const void *second);
void release_memo(Memo *memo);
void learn(Memory *memory, const StepList *whole, PyObject **registers);
void count_use(Memory *memory);
void forget(Memory *memory);

/* memo_builder.c */
Memo *build_memo(const StepList *whole, const Sighting *sightings, PyObject **registers);

/* primitives.c */
int surely_dies_quietly(PyObject *object);

/* stamps.c */
const void *stamp_of(PyObject *object, int is_first_look);

static inline uint64_t
word_at(const void *address)
{
    uint64_t word;
    memcpy(&word, address, sizeof(word));
    return word;
}

#endif
