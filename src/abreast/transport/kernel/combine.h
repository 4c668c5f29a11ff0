/* Element-wise reduction of several arrays in a given tree order. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The order of both is repeated in native.py. */
typedef enum { FLOAT32, FLOAT64, BFLOAT16, FLOAT16, INT8, UINT8, INT16, INT32, INT64, DTYPE_COUNT } dtype;
typedef enum { SUM, PRODUCT, MINIMUM, MAXIMUM, BIT_AND, BIT_OR, BIT_XOR, OPERATION_COUNT } operation;

#define MAX_DEPTH 32

typedef struct {
    dtype type;
    operation op;
    const char *const *sources;
    const uint8_t *merges; /* After pushing source i, combine the top two this many times. */
    size_t source_count;
    char *const *targets; /* Each receives the result, and may be one of the sources. */
    size_t target_count;
    bool scaled; /* Floating-point types only: multiply by `scale`, and check the result. */
    double scale;
} reduction;

size_t dtype_size(dtype type);
bool combine_supports(dtype type, operation op);

/* Whether `merges` leaves exactly one result and stays within MAX_DEPTH. */
bool combine_accepts(const uint8_t *merges, size_t count);

/* Reduces the bytes from `start` to `stop`. Returns false if a scaled result is not finite.
 * Every element is rounded after every operation, so neither slicing nor vector width changes a bit. */
bool combine(const reduction *job, size_t start, size_t stop);

/* Picks the widest vectors that this processor has, or the portable code. Returns the choice. */
const char *combine_select(bool portable);
