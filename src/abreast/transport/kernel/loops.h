/* The inner loops, left to the compiler's vectoriser. combine.c includes this once for each
 * instruction set, with NAME and TARGET defined, so it has no include guard. */

#define SAME(x) (x)

/* `out` may be an operand itself, but never overlaps one in part. x - x is 0 for finite x only. */
#define LOOPS(type, stored, computed, load, store)                                                      \
    TARGET static void NAME(type##_add)(void *out, const void *left, const void *right, size_t count) { \
        const stored *a = left, *b = right;                                                             \
        _Pragma("GCC ivdep") for (size_t i = 0; i < count; i++)                                         \
            ((stored *)out)[i] = store(load(a[i]) + load(b[i]));                                        \
    }                                                                                                   \
    TARGET static bool NAME(type##_scale)(void *out, const void *in, double scale, size_t count) {      \
        int bad = 0;                                                                                    \
        _Pragma("GCC ivdep") for (size_t i = 0; i < count; i++) {                                       \
            stored result = store(load(((const stored *)in)[i]) * (computed)scale);                     \
            ((stored *)out)[i] = result;                                                                \
            bad |= load(result) - load(result) != 0;                                                    \
        }                                                                                               \
        return !bad;                                                                                    \
    }

LOOPS(float32, float, float, SAME, SAME)
LOOPS(float64, double, double, SAME, SAME)
LOOPS(bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)
LOOPS(float16, uint16_t, float, from_float16, to_float16)

static const loops NAME(table)[DTYPE_COUNT] = {
    [FLOAT32] = {NAME(float32_add), NAME(float32_scale), 4},
    [FLOAT64] = {NAME(float64_add), NAME(float64_scale), 8},
    [BFLOAT16] = {NAME(bfloat16_add), NAME(bfloat16_scale), 2},
    [FLOAT16] = {NAME(float16_add), NAME(float16_scale), 2},
};

#undef NAME
#undef TARGET
