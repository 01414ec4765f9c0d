/* When a program gets a memo, and whether that still holds. None of this runs Python. */
#include "program.h"

/* A memo is made from so many runs in a row. Each that is soon stale doubles both figures. */
#define FIRST_LOOKS 2
#define FIRST_PAUSE 2
#define MAX_LOOKS 32
#define MAX_SETBACKS 7
/* Making one costs about as much as so many runs of the guards, and one for each look. */
#define PAYBACK 8
/* What changed during the looks may have settled since, so it is made again, ever more seldom. */
#define FIRST_LIFETIME 64L
#define MAX_RENEWALS 8

static int
holds(const Lookup *lookup)
{
    return has_only_text_keys(lookup->dict) &&
           PyDict_GetItemWithError(lookup->dict, lookup->key) == lookup->value;
}

/* After the early steps. If nothing has changed, it fills the blanks among the results. */
int
recall(const Memo *memo, PyObject **results)
{
    for (int i = 0; i < memo->early_count; i++) {
        if (memo->roots[i] != NULL && memo->roots[i] != results[i]) {
            return 0;
        }
    }
    /* The order matters: each address is that of a live object only if all before it hold. */
    const Lookup *lookup = memo->lookups;
    for (const Watch *watch = memo->watches; watch < memo->watches + memo->watch_count; watch++) {
        if (watch->address != NULL ? word_at(watch->address) != watch->value : !holds(lookup++)) {
            return 0;
        }
    }
    for (int i = 0; i < memo->known_count; i++) {
        results[memo->early_count + i] = Py_NewRef(memo->known[i]);
    }
    return 1;
}

int
compare_addresses(const void *first, const void *second)
{
    uintptr_t a = (uintptr_t) * (PyObject *const *)first, b = (uintptr_t) * (PyObject *const *)second;
    return (a > b) - (a < b);
}

int
is_among_distinct(const Memo *memo, PyObject *object)
{
    return bsearch(&object, memo->distinct, memo->distinct_count, sizeof(object),
                   compare_addresses) != NULL;
}

void
release_memo(Memo *memo)
{
    if (memo == NULL || --memo->users > 0) {
        return;
    }
    for (int i = 0; i < memo->kept_count; i++) {
        Py_DECREF(memo->kept[i]);
    }
    free_step_list(&memo->rest);
    void *blocks[] = {memo->origins, memo->roots, memo->watches,  memo->lookups,
                      memo->known,   memo->kept,  memo->distinct, memo};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(blocks); i++) {
        PyMem_Free(blocks[i]);
    }
}

void
forget(Memory *memory)
{
    Memo *memo = memory->memo;
    PyMem_Free(memory->sightings);
    *memory = (Memory){.setbacks = memory->setbacks, .renewals = memory->renewals};
    release_memo(memo);
}

void
count_use(Memory *memory)
{
    if (++memory->runs == FIRST_LIFETIME << 3 * memory->renewals) {
        memory->renewals = Py_MIN(memory->renewals + 1, MAX_RENEWALS);
        memory->setbacks = 0;
        forget(memory);
    }
}

static Sighting
sight(const Step *step, PyObject **registers, PyObject *result, int is_first_look)
{
    Sighting seen = {.result = result, .has_same_result = 1, .has_same_stamp = 1};
    if (step->primitive == SIZE_OF) { /* A large size is a new object each time. */
        seen.result = NULL;
        seen.stamp = PyLong_AsSize_t(result);
    }
    else if (step->primitive >= DICT_ENTRY || step->primitive == HAS_TYPE) {
        PyObject *subject = registers[step->first];
        int is_own = step->primitive >= DICT_ENTRY && step->primitive <= IS_SUBTYPE;
        const void *stamp = stamp_of(is_own ? subject : (PyObject *)Py_TYPE(subject), is_first_look);
        seen.has_same_stamp = stamp != NULL;
        seen.stamp = stamp == NULL ? 0 : word_at(stamp);
    }
    return seen;
}

static void
look(Sighting *sightings, const StepList *whole, PyObject **registers, int is_first)
{
    PyObject **results = registers + first_result(whole);
    for (Py_ssize_t i = 0; i < whole->guards_end; i++) {
        Sighting now = sight(&whole->steps[i], registers, results[i], is_first);
        Sighting *before = &sightings[i];
        if (is_first) {
            *before = now;
        }
        before->has_same_result &= now.result == before->result;
        before->has_same_stamp &= now.has_same_stamp && now.stamp == before->stamp;
    }
}

/* After all of a program's guards have been run, and have held. */
void
learn(Memory *memory, const StepList *whole, PyObject **registers)
{
    int looks = Py_MIN(FIRST_LOOKS << memory->setbacks, MAX_LOOKS);
    if (memory->memo != NULL) {
        int has_paid = memory->runs >= PAYBACK + looks;
        memory->setbacks = has_paid ? 0 : Py_MIN(memory->setbacks + 1, MAX_SETBACKS);
        memory->renewals = 0;
        forget(memory);
        return;
    }
    long looked = memory->runs++ - (FIRST_PAUSE << memory->setbacks);
    if (looked == 0) {
        memory->sightings = PyMem_Malloc((whole->guards_end + 1) * sizeof(Sighting));
    }
    if (memory->sightings == NULL) {
        return;
    }
    look(memory->sightings, whole, registers, looked == 0);
    if (looked + 1 == looks) {
        Memo *memo = build_memo(whole, memory->sightings, registers);
        forget(memory);
        memory->memo = memo;
    }
}
