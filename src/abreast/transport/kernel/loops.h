/* The inner loops, left to the compiler's vectoriser. combine.c includes this once for each
 * instruction set, with NAME and TARGET defined, so it has no include guard. */

#define SAME(x) (x)

#define LOOP(name, stored, computed, load, store, expression)                                           \
    TARGET static void NAME(name)(void *out, const void *left, const void *right, size_t count) {       \
        _Pragma("GCC ivdep") for (size_t i = 0; i < count; i++) {                                       \
            computed a = load(((const stored *)left)[i]), b = load(((const stored *)right)[i]);         \
            ((stored *)out)[i] = store(expression);                                                     \
        }                                                                                               \
    }

/* `a != a` carries a NaN through minimum and maximum, as torch does. x - x is 0 for finite x only. */
#define FLOAT_LOOPS(type, stored, computed, load, store)                                                \
    LOOP(type##_sum, stored, computed, load, store, a + b)                                              \
    LOOP(type##_product, stored, computed, load, store, a * b)                                          \
    LOOP(type##_minimum, stored, computed, load, store, (a < b) | (a != a) ? a : b)                     \
    LOOP(type##_maximum, stored, computed, load, store, (a > b) | (a != a) ? a : b)                     \
    TARGET static bool NAME(type##_scale)(void *out, const void *in, double scale, size_t count) {      \
        int bad = 0;                                                                                    \
        _Pragma("GCC ivdep") for (size_t i = 0; i < count; i++) {                                       \
            stored result = store(load(((const stored *)in)[i]) * (computed)scale);                     \
            ((stored *)out)[i] = result;                                                                \
            bad |= load(result) - load(result) != 0;                                                    \
        }                                                                                               \
        return !bad;                                                                                    \
    }

/* Sums and products are unsigned, since only those may wrap. */
#define INTEGER_LOOPS(type, stored, wrapping)                                                           \
    LOOP(type##_sum, stored, wrapping, SAME, SAME, a + b)                                               \
    LOOP(type##_product, stored, wrapping, SAME, SAME, a * b)                                           \
    LOOP(type##_minimum, stored, stored, SAME, SAME, a < b ? a : b)                                     \
    LOOP(type##_maximum, stored, stored, SAME, SAME, a > b ? a : b)                                     \
    LOOP(type##_and, stored, stored, SAME, SAME, a & b)                                                 \
    LOOP(type##_or, stored, stored, SAME, SAME, a | b)                                                  \
    LOOP(type##_xor, stored, stored, SAME, SAME, a ^ b)

FLOAT_LOOPS(float32, float, float, SAME, SAME)
FLOAT_LOOPS(float64, double, double, SAME, SAME)
FLOAT_LOOPS(bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)
FLOAT_LOOPS(float16, uint16_t, float, from_float16, to_float16)
INTEGER_LOOPS(int8, int8_t, uint32_t)
INTEGER_LOOPS(uint8, uint8_t, uint32_t)
INTEGER_LOOPS(int16, int16_t, uint32_t)
INTEGER_LOOPS(int32, int32_t, uint32_t)
INTEGER_LOOPS(int64, int64_t, uint64_t)

#define ARITHMETIC(type) NAME(type##_sum), NAME(type##_product), NAME(type##_minimum), NAME(type##_maximum)
#define FLOAT_ROW(type) {{ARITHMETIC(type)}, NAME(type##_scale)}
#define INTEGER_ROW(type) {{ARITHMETIC(type), NAME(type##_and), NAME(type##_or), NAME(type##_xor)}, NULL}

static const loops NAME(table)[DTYPE_COUNT] = {
    FLOAT_ROW(float32), FLOAT_ROW(float64), FLOAT_ROW(bfloat16), FLOAT_ROW(float16), INTEGER_ROW(int8),
    INTEGER_ROW(uint8), INTEGER_ROW(int16), INTEGER_ROW(int32),  INTEGER_ROW(int64),
};

#undef NAME
#undef TARGET
