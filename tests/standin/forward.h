/* Makes C functions that call `MODULE.dispatch(name, arguments)` in the Python process that loaded them.
 * Every argument of the driver's and NVML's functions is an integer or a pointer, so one signature serves all. */
#include <stdlib.h>

/* Of Python's stable interface, so that one build serves every version and needs no headers of theirs. */
typedef struct object PyObject;
int PyGILState_Ensure(void);
void PyGILState_Release(int), PyErr_Print(void), Py_DecRef(PyObject *);
void PyErr_Fetch(PyObject **, PyObject **, PyObject **), PyErr_Restore(PyObject *, PyObject *, PyObject *);
PyObject *PyImport_ImportModule(const char *), *PyObject_CallMethod(PyObject *, const char *, const char *, ...);
long long PyLong_AsLongLong(PyObject *);

typedef unsigned long long word;

static long long forward(const char *name, const word *a) {
    int state = PyGILState_Ensure();
    PyObject *type, *value, *trace;
    PyErr_Fetch(&type, &value, &trace); /* a destructor may call us while an exception is on its way */
    PyObject *module = PyImport_ImportModule(MODULE);
    PyObject *result = module ? PyObject_CallMethod(module, "dispatch", "s(KKKKKKKKKKKK)", name, a[0], a[1], a[2],
                                                    a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11])
                              : NULL;
    if (!result) {
        PyErr_Print();
        abort();
    }
    long long status = PyLong_AsLongLong(result);
    Py_DecRef(result);
    Py_DecRef(module);
    PyErr_Restore(type, value, trace);
    PyGILState_Release(state);
    return status;
}

#define FORWARD(name)                                                                                                \
    long long name(word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l) { \
        return forward(#name, (word[]){a, b, c, d, e, f, g, h, i, j, k, l});                                         \
    }
