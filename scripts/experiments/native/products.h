// Matrix products on 32 columns at a time, in float32 or in pairs of bfloat16.
#include <stdint.h>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#define EACH(i, n) for (int i = 0; i < (n); i++)
#define INLINE static inline __attribute__((always_inline))
typedef float Floats __attribute__((vector_size(64), may_alias));
typedef uint32_t Pairs __attribute__((vector_size(64), may_alias));
typedef uint32_t Word __attribute__((may_alias));

INLINE Pairs paired(const float *low, const float *high) {
  return (*(Pairs *)low + 0x8000) >> 16 | ((*(Pairs *)high + 0x8000) & 0xFFFF0000);
}

INLINE Floats add_pairs(Floats sum, Pairs a, Pairs b) {
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  sum += (Floats)(a & 0xFFFF0000) * (Floats)(b & 0xFFFF0000);
  return sum + (Floats)(a << 16) * (Floats)(b << 16);
#endif
}

enum { IN_PAIRS = 1, ADDING = 2 };

// c[i][0:32] = Σ a[i, p] · b[p][0:32]. Strides count 32-bit words, and 8 divides `rows`.
INLINE void product(int how, int rows, int depth, float *c, int c_row, const void *a, int a_row,
                    int a_step, const void *b, int b_step) {
  for (int i = 0; i < rows; i += 8) {
    Floats sum[8][2];
    EACH(r, 8) EACH(v, 2) sum[r][v] = (Floats){};
    if (how & ADDING) EACH(r, 8) EACH(v, 2) sum[r][v] = ((Floats *)(c + (i + r) * c_row))[v];
    EACH(p, depth) {
      const Pairs *y = (const Pairs *)((const Word *)b + p * b_step);
      EACH(r, 8) {
        Pairs x = (Pairs){} + ((const Word *)a)[(i + r) * a_row + p * a_step];
        if (how & IN_PAIRS) EACH(v, 2) sum[r][v] = add_pairs(sum[r][v], x, y[v]);
        else EACH(v, 2) sum[r][v] += (Floats)x * (Floats)y[v];
      }
    }
    EACH(r, 8) EACH(v, 2) ((Floats *)(c + (i + r) * c_row))[v] = sum[r][v];
  }
}

// Of 16 × 16 words, by four perfect shuffles.
INLINE void transpose(Pairs x[16]) {
  _Pragma("GCC unroll 4") EACH(turn, 4) {
    Pairs y[16];
    EACH(i, 8) {
      y[2 * i] = __builtin_shufflevector(x[i], x[i + 8], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      y[2 * i + 1] = __builtin_shufflevector(x[i], x[i + 8], 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    EACH(i, 16) x[i] = y[i];
  }
}
