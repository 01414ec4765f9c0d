/* Dropout's masks, from the state of one of torch's generators for the CPU.
 *
 * Torch takes the Mersenne Twister's words one call at a time. This makes them in vectors. It is
 * used only once it has given torch's values, and left torch's state, in this process.
 */
#include "native.h"

#include <math.h>
#include <stdint.h>

#define WORDS 624
#define MIDDLE 397

/* How the tensor that `Generator.get_state` gives begins. */
typedef struct {
    uint64_t seed;
    int32_t left, is_seeded; /* `left` is one more than the words that are still unused */
    uint64_t next, words[WORDS];
} State;

/* A generator's words, of which those from `next` on are unused. */
typedef struct {
    uint32_t words[WORDS];
    Py_ssize_t next;
} Twister;

static inline uint32_t
twisted(uint32_t word, uint32_t following, uint32_t far)
{
    uint32_t joined = (word & 0x80000000u) | (following & 0x7fffffffu);
    return far ^ (joined >> 1) ^ (-(following & 1) & 0x9908b0dfu);
}

static inline uint32_t
tempered(uint32_t word)
{
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c5680u;
    word ^= (word << 15) & 0xefc60000u;
    return word ^ (word >> 18);
}

FOR_EACH_PROCESSOR static void
take_words(Twister *twister, uint32_t *taken, Py_ssize_t count)
{
    uint32_t *words = twister->words;
    while (count > 0) {
        if (twister->next == WORDS) {
#pragma omp simd safelen(16)
            for (int i = 0; i < WORDS - MIDDLE; i++) {
                words[i] = twisted(words[i], words[i + 1], words[i + MIDDLE]);
            }
#pragma omp simd safelen(16)
            for (int i = WORDS - MIDDLE; i < WORDS - 1; i++) {
                words[i] = twisted(words[i], words[i + 1], words[i + MIDDLE - WORDS]);
            }
            words[WORDS - 1] = twisted(words[WORDS - 1], words[0], words[MIDDLE - 1]);
            twister->next = 0;
        }
        Py_ssize_t part = Py_MIN(count, WORDS - twister->next);
        const uint32_t *unused = words + twister->next;
#pragma omp simd
        for (Py_ssize_t i = 0; i < part; i++) {
            taken[i] = tempered(unused[i]);
        }
        twister->next += part, taken += part, count -= part;
    }
}

/* Two words, the high one first, make a fraction of 53 bits. A value is 1 if that is below `p`. */
FOR_EACH_PROCESSOR static void
fill(Twister *twister, float *target, Py_ssize_t count, double p)
{
    uint64_t bound = (uint64_t)ceil(ldexp(p, 53));
    uint32_t high_bound = (uint32_t)(bound >> 32), low_bound = (uint32_t)bound, pairs[2 * WORDS];
    for (Py_ssize_t part; count > 0; target += part, count -= part) {
        part = Py_MIN(count, WORDS);
        take_words(twister, pairs, 2 * part);
#pragma omp simd
        for (Py_ssize_t i = 0; i < part; i++) {
            uint32_t high = pairs[2 * i] & 0x1fffffu, low = pairs[2 * i + 1];
            target[i] = (high < high_bound) | ((high == high_bound) & (low < low_bound));
        }
    }
}

/* Gives the tensor that holds `*state`. */
static PyObject *
get_state(PyObject *generator, State **state)
{
    PyObject *tensor = PyObject_CallMethod(generator, "get_state", NULL);
    PyObject *address = tensor ? PyObject_CallMethod(tensor, "data_ptr", NULL) : NULL;
    *state = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    if (*state == NULL) {
        Py_CLEAR(tensor);
    }
    return tensor;
}

/* The GIL is held throughout, so only an op that is already under way can draw meanwhile. */
static PyObject *
draw_bernoulli(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *generator;
    Py_ssize_t target, count;
    double p;
    if (!PyArg_ParseTuple(args, "Onnd", &generator, &target, &count, &p)) {
        return NULL;
    }
    State *before, *after;
    PyObject *first = get_state(generator, &before);
    if (first == NULL) {
        return NULL;
    }
    Twister twister = {.next = WORDS + 1 - (Py_ssize_t)before->left};
    int is_usual = before->left == 1 || (uint64_t)twister.next == before->next;
    if (!(0 <= p && p <= 1 && count > 0 && 0 < twister.next && twister.next <= WORDS && is_usual)) {
        Py_DECREF(first);
        Py_RETURN_FALSE;
    }
    for (int i = 0; i < WORDS; i++) {
        twister.words[i] = (uint32_t)before->words[i];
    }
    fill(&twister, (float *)target, count, p);

    PyObject *second = get_state(generator, &after), *result = NULL;
    if (second != NULL && memcmp(before, after, sizeof(State)) != 0) {
        result = Py_NewRef(Py_False);
    }
    else if (second != NULL) {
        after->next = twister.next, after->left = (int32_t)(WORDS + 1 - twister.next);
        for (int i = 0; i < WORDS; i++) {
            after->words[i] = twister.words[i];
        }
        if ((result = PyObject_CallMethod(generator, "set_state", "(O)", second)) != NULL) {
            Py_SETREF(result, Py_NewRef(Py_True));
        }
    }
    Py_DECREF(first);
    Py_XDECREF(second);
    return result;
}

PyMethodDef bernoulli_functions[] = {
    {"draw_bernoulli", draw_bernoulli, METH_VARARGS, NULL},
    {0},
};
