/* Decoding a program's steps, and refusing any that would read outside its registers. */
#include "program.h"

#define ANY -1

static const struct {
    const char *name;
    int count, is_check, primitive;
} primitives[] = {
    {"is_same", 2, 1, IS_SAME},
    {"is_equal", 2, 1, IS_EQUAL},
    {"has_type", 2, 1, HAS_TYPE},
    {"is_present", 1, 1, IS_PRESENT},
    {"is_falsy", 1, 1, IS_FALSY},
    {"is_routine", 2, 1, IS_ROUTINE},
    {"are_distinct", ANY, 1, ARE_DISTINCT},
    {"dies_quietly", ANY, 1, DIES_QUIETLY},
    {"is_subtype", 2, 1, IS_SUBTYPE},
    {"is_subtype", 2, 0, IS_SUBTYPE},
    {"make_tuple", ANY, 0, MAKE_TUPLE},
    {"size_of", 1, 0, SIZE_OF},
    {"item_at", 2, 0, ITEM_AT},
    {"dict_entry", 2, 0, DICT_ENTRY},
    {"class_entry", 2, 0, CLASS_ENTRY},
    {"inherited_entry", 3, 0, INHERITED_ENTRY},
    {"native_base", 1, 0, NATIVE_BASE},
    {"type_of", 1, 0, TYPE_OF},
    {"instance_dict", 1, 0, INSTANCE_DICT},
    {"cell_content", 1, 0, CELL_CONTENT},
    {"field", 2, 0, FIELD},
};

static int
identify(Step *step, PyMethodDef *definition)
{
    PyMethodDef *own = primitive_functions;
    while (own->ml_name != NULL && own != definition) {
        own++;
    }
    for (size_t i = 0; own == definition && i < Py_ARRAY_LENGTH(primitives); i++) {
        if (step->kind == (primitives[i].is_check ? STEP_CHECK : STEP_CALL) &&
            (primitives[i].count == step->count || primitives[i].count == ANY) &&
            strcmp(own->ml_name, primitives[i].name) == 0) {
            return primitives[i].primitive;
        }
    }
    return OPAQUE;
}

static int
has_value(StepList *list, Py_ssize_t operand, Py_ssize_t known)
{
    Py_ssize_t step = operand - first_result(list);
    return 0 <= operand && operand < known && (step < 0 || list->steps[step].kind == STEP_CALL);
}

static void
note_late_use(StepList *list, Py_ssize_t operand)
{
    if (operand >= first_result(list)) {
        list->steps[operand - first_result(list)].outlives_guards = 1;
    }
}

/* `words` holds, for each step: its kind, its number of arguments, its callable and those.
   `steps` has room for them. Gives -1, and sets no exception, if they are malformed. */
int
decode_step_list(StepList *list, Py_ssize_t words)
{
    Py_ssize_t known = first_result(list);
    for (Py_ssize_t at = 0; at < words; list->length++) {
        Step *step = &list->steps[list->length];
        int *word = &list->words[at];
        if (words - at < 3 || word[1] < 0 || word[1] > words - at - 3) {
            return -1;
        }
        *step = (Step){.kind = (unsigned char)word[0], .count = word[1], .operands = word + 2};
        for (int i = 0; i <= step->count; i++) {
            if (!has_value(list, step->operands[i], known)) {
                return -1;
            }
            if (list->length >= list->guards_end) {
                note_late_use(list, step->operands[i]);
            }
        }
        step->first = step->operands[step->count > 0];
        step->last = step->operands[step->count];
        if (step->operands[0] < PyTuple_GET_SIZE(list->constants)) {
            PyObject *callable = PyTuple_GET_ITEM(list->constants, step->operands[0]);
            if (PyCFunction_CheckExact(callable) &&
                PyCFunction_GET_FLAGS(callable) == METH_FASTCALL) {
                PyMethodDef *definition = ((PyCFunctionObject *)callable)->m_ml;
                step->fast = (_PyCFunctionFast)(void (*)(void))definition->ml_meth;
                step->primitive = (unsigned char)identify(step, definition);
            }
        }
        known += list->length < list->commit;
        at += 3 + step->count;
    }
    int in_order = 0 <= list->guards_end && list->guards_end <= list->commit &&
                   list->commit <= list->length;
    if (!in_order || !has_value(list, list->result, known)) {
        return -1;
    }
    note_late_use(list, list->result);
    return 0;
}

void
free_step_list(StepList *list)
{
    PyMem_Free(list->words);
    PyMem_Free(list->steps);
}
