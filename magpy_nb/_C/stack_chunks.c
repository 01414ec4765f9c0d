/* Keeps a few freed chunks of Python's frame stack, for the next that are needed.
 *
 * CPython maps and unmaps a chunk each time that calls cross its edge, which can halve a loop's
 * speed. The driver's frames make the stack deeper, so they move edges into the user's hot code.
 */
#include "native.h"

#include <stdatomic.h>

/* As `DATA_STACK_CHUNK_SIZE` in pystate.c. The same allocator's arenas are far larger. */
#define CHUNK_BYTES (16 * 1024)
#define SPARES 8

static PyObjectArenaAllocator original;
/* A thread's last chunk may be freed without the GIL. */
static _Atomic(void *) spares[SPARES];

static void *
allocate(void *Py_UNUSED(context), size_t size)
{
    for (int i = 0; size == CHUNK_BYTES && i < SPARES; i++) {
        void *chunk = atomic_exchange(&spares[i], NULL);
        if (chunk != NULL) {
            return chunk;
        }
    }
    return original.alloc(original.ctx, size);
}

static void
release(void *Py_UNUSED(context), void *chunk, size_t size)
{
    for (int i = 0; size == CHUNK_BYTES && chunk != NULL && i < SPARES; i++) {
        chunk = atomic_exchange(&spares[i], chunk);
    }
    if (chunk != NULL) {
        original.free(original.ctx, chunk, size);
    }
}

void
keep_stack_chunks(void)
{
    if (original.alloc == NULL) {
        PyObject_GetArenaAllocator(&original);
        PyObject_SetArenaAllocator(&(PyObjectArenaAllocator){NULL, allocate, release});
    }
}
