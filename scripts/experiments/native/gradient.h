// The loss and gradient of a byte-level Llama of L layers, width D and feed-forward size F.
// A sequence and a head each have 32 entries. Activations are [feature][position].
#include <math.h>
#include <string.h>

#include "products.h"

enum { T = 32, V = 256, HEADS = D / T, WIDEST = F > V ? F : V, GROUP = 6 };
typedef float Row[T] __attribute__((aligned(64)));
#define ALL(n) EACH(i, n) EACH(t, T)

// In the order of `jax.tree.leaves`.
typedef struct {
  float attention_norm[L][D], down[L][F * D], ffn_norm[L][D], gate[L][D * F], key[L][D * D];
  float output[L][D * D], query[L][D * D], up[L][D * F], value[L][D * D];
  float embedding[V][D], final_norm[D], head[D * V];
} __attribute__((aligned(64))) Weights;

// A matrix in pairs along each axis, and what a group of sequences gave its gradient's two factors.
#define INPUT(K) struct { Pairs now[K], kept[K][GROUP]; }
#define MATRIX(K, N) struct { Pairs forward[N / 16][K / 2], backward[K][N / 32], kept[N / 32][GROUP * 16][2]; }
#define ROWS(m) (int)(sizeof(m).backward / sizeof(m).backward[0])
#define COLUMNS(m) (int)(16 * sizeof(m).forward / sizeof(m).forward[0])

typedef struct { Row unit[D], scale; } Norm;
static struct {
  MATRIX(D, D) query, key, value, output;
  MATRIX(D, F) gate, up;
  MATRIX(F, D) down;
  INPUT(D) attention_in, output_in, ffn_in;
  INPUT(F) down_in;
  Norm attention_norm, ffn_norm;
  Row q[D], k[D], v[D], shares[D], gated[F], raised[F], sigmoid[F];
} layers[L];
static MATRIX(D, V) head;
static INPUT(D) head_in;
static Row cosines[T / 2], sines[T / 2];
static int slot;

__attribute__((constructor)) static void fill_angles(void) {
  ALL(T / 2) cosines[i][t] = cos(t * pow(THETA, -2.0 * i / T)), sines[i][t] = sin(t * pow(THETA, -2.0 * i / T));
}

INLINE float exponential(float x) {
  x = fminf(fmaxf(x, -60), 60) * 1.44269504f;
  union { int32_t bits; float value; } whole = {(int)(x + 127.5f)};
  x = (x - (whole.bits - 127)) * 0.69314718f, whole.bits <<= 23;
  return whole.value * (1 + x * (1 + x * (0.5f + x * (0.167535f + x * 0.041918f))));
}

INLINE void pack(int K, int N, Pairs *forward, Pairs *backward, const float *w) {
  EACH(p, K / 2) EACH(n, N / 16) {
    const float *low = w + (p + p / 16 * 16) * N + 16 * n;
    forward[n * K / 2 + p] = paired(low, low + 16 * N);
  }
  EACH(p, K * N / 32) backward[p] = paired(w + 32 * p, w + 32 * p + 16);
}
#define PACK(m, w) pack(ROWS(m), COLUMNS(m), *(m).forward, *(m).backward, w)

INLINE void pair_rows(int n, Pairs *out, Row *x) {
  EACH(p, n / 2) EACH(v, 2) out[2 * p + v] = paired(x[p + p / 16 * 16] + 16 * v, x[p + p / 16 * 16 + 16] + 16 * v);
}
#define FEED(in, x) do { \
    pair_rows(sizeof(in).now / 64, (in).now, x); \
    EACH(i, (int)sizeof(in).now / 64) (in).kept[i][slot] = paired(x[i], x[i] + 16); \
  } while (0)
#define APPLY(how, y, m, in) \
  EACH(n, COLUMNS(m) / 16) product(IN_PAIRS | how, 16, ROWS(m) / 2, y[16 * n], T, (m).forward[n], 1, 16, (in).now, T)

INLINE void pull(int how, int K, int N, Row *dx, Pairs *backward, Pairs (*kept)[GROUP * 16][2], Row *dy) {
  Pairs pairs[WIDEST], block[16];
  pair_rows(N, pairs, dy);
  product(IN_PAIRS | how, K, N / 2, *dx, T, backward, N / 2, 1, pairs, T);
  EACH(n, N / 16) {
    EACH(i, 16) block[i] = paired(dy[16 * n + i], dy[16 * n + i] + 16);
    transpose(block);
    EACH(i, 16) kept[n / 2][16 * slot + i][n % 2] = block[i];
  }
}
#define PULL(how, dx, m, dy) pull(how, ROWS(m), COLUMNS(m), dx, *(m).backward, (m).kept, dy)
#define SUM_UP(g, m, in) EACH(n, COLUMNS(m) / 32) \
  product(IN_PAIRS | how, ROWS(m), 16 * (slot + 1), g + 32 * n, COLUMNS(m), (in).kept, 16 * GROUP, 1, (m).kept[n], T)

static void normalize(Row *restrict y, Norm *restrict norm, Row *restrict x, const float *restrict w) {
  Row sum = {};
  ALL(D) sum[t] += x[i][t] * x[i][t];
  EACH(t, T) norm->scale[t] = sum[t] = 1 / sqrtf(sum[t] / D + (float)EPSILON);
  ALL(D) y[i][t] = (norm->unit[i][t] = x[i][t] * sum[t]) * w[i];
}

static void pull_norm(Row *restrict dx, Norm *restrict norm, Row *restrict dy, const float *restrict w, float *restrict g) {
  Row along = {};
  ALL(D) along[t] += dy[i][t] * norm->unit[i][t] * (w[i] * (1.f / D));
  ALL(D) dx[i][t] += (dy[i][t] * w[i] - norm->unit[i][t] * along[t]) * norm->scale[t];
  EACH(i, D) {
    Floats *a = (Floats *)dy[i], *b = (Floats *)norm->unit[i], s = a[0] * b[0] + a[1] * b[1];
    float sum = 0;
    EACH(t, 16) sum += s[t];
    g[i] += sum;
  }
}

static void rotate(Row *restrict x, float sign, float scale) {
  EACH(h, HEADS) ALL(T / 2) {
    float a = x[h * T + i][t], b = x[h * T + T / 2 + i][t], c = scale * cosines[i][t], s = sign * scale * sines[i][t];
    x[h * T + i][t] = a * c - b * s, x[h * T + T / 2 + i][t] = b * c + a * s;
  }
}

INLINE void softmax(int n, Row *restrict x, float total) {
  Row most, sum = {};
  EACH(t, T) most[t] = x[0][t];
  ALL(n) most[t] = fmaxf(most[t], x[i][t]);
  ALL(n) sum[t] += x[i][t] = exponential(x[i][t] - most[t]);
  EACH(t, T) sum[t] = total / sum[t];
  ALL(n) x[i][t] *= sum[t];
}

static void by_rows(Row *c, Row *a, Row *b) { product(0, T, T, *c, T, a, T, 1, b, T); }     // a·b
static void by_columns(Row *c, Row *a, Row *b) { product(0, T, T, *c, T, a, 1, T, b, T); }  // aᵀ·b
static void by_both(Row *c, Row *a, Row *b) {                                               // a·bᵀ
  Pairs turned[T][2], block[16];
  EACH(u, 2) EACH(v, 2) {
    EACH(i, 16) block[i] = ((Pairs *)b[16 * u + i])[v];
    transpose(block);
    EACH(i, 16) turned[16 * v + i][u] = block[i];
  }
  by_rows(c, a, (Row *)turned);
}

static Row x[D], h[D], hidden[F], logits[V];
static Norm final_norm;

// The nats of one sequence. It leaves `weight` times the probabilities in `logits`.
static float forward(const Weights *w, const uint8_t *tokens, float weight) {
  ALL(D) x[i][t] = w->embedding[tokens[t]][i];
  EACH(l, L) {
    __auto_type a = &layers[l];
    normalize(h, &a->attention_norm, x, w->attention_norm[l]);
    FEED(a->attention_in, h);
    APPLY(0, a->q, a->query, a->attention_in);
    APPLY(0, a->k, a->key, a->attention_in);
    APPLY(0, a->v, a->value, a->attention_in);
    rotate(a->q, 1, 1 / sqrtf(T)), rotate(a->k, 1, 1);
    for (int n = 0; n < D; n += T) {
      by_columns(a->shares + n, a->k + n, a->q + n);
      ALL(T) a->shares[n + i][t] = i > t ? -1e30f : a->shares[n + i][t];
      softmax(T, a->shares + n, 1);
      by_rows(h + n, a->v + n, a->shares + n);
    }
    FEED(a->output_in, h);
    APPLY(ADDING, x, a->output, a->output_in);
    normalize(h, &a->ffn_norm, x, w->ffn_norm[l]);
    FEED(a->ffn_in, h);
    APPLY(0, a->gated, a->gate, a->ffn_in);
    APPLY(0, a->raised, a->up, a->ffn_in);
    ALL(F) a->sigmoid[i][t] = 1 / (1 + exponential(-a->gated[i][t]));
    ALL(F) hidden[i][t] = a->gated[i][t] * a->sigmoid[i][t] * a->raised[i][t];
    FEED(a->down_in, hidden);
    APPLY(ADDING, x, a->down, a->down_in);
  }
  normalize(h, &final_norm, x, w->final_norm);
  FEED(head_in, h);
  APPLY(0, logits, head, head_in);
  softmax(V, logits, weight);
  float nats = 0;
  EACH(t, T) nats -= logf(logits[tokens[t + 1]][t] / weight);
  return nats;
}

static void backward(const Weights *w, Weights *g, const uint8_t *tokens, float weight) {
  static Row dq[D], dk[D], dv[D], scores[T], draised[F];
  EACH(t, T) logits[tokens[t + 1]][t] -= weight;
  PULL(0, h, head, logits);
  memset(x, 0, sizeof x);
  pull_norm(x, &final_norm, h, w->final_norm, g->final_norm);
  for (int l = L; l--;) {
    __auto_type a = &layers[l];
    PULL(0, hidden, a->down, x);
    ALL(F) {
      float s = a->sigmoid[i][t], silu = s * a->gated[i][t];
      draised[i][t] = hidden[i][t] * silu;
      hidden[i][t] *= a->raised[i][t] * (s + silu * (1 - s));
    }
    PULL(0, h, a->gate, hidden), PULL(ADDING, h, a->up, draised);
    pull_norm(x, &a->ffn_norm, h, w->ffn_norm[l], g->ffn_norm[l]);
    PULL(0, h, a->output, x);
    for (int n = 0; n < D; n += T) {
      Row mean = {};
      by_both(dv + n, h + n, a->shares + n), by_columns(scores, a->v + n, h + n);
      ALL(T) mean[t] += scores[i][t] * a->shares[n + i][t];
      ALL(T) scores[i][t] = (scores[i][t] - mean[t]) * a->shares[n + i][t];
      by_rows(dq + n, a->k + n, scores), by_both(dk + n, a->q + n, scores);
    }
    rotate(dq, -1, 1 / sqrtf(T)), rotate(dk, -1, 1);
    PULL(0, h, a->query, dq), PULL(ADDING, h, a->key, dk), PULL(ADDING, h, a->value, dv);
    pull_norm(x, &a->attention_norm, h, w->attention_norm[l], g->attention_norm[l]);
  }
  EACH(t, T) EACH(i, D) g->embedding[tokens[t]][i] += x[i][t];
}

INLINE void sum_up(int how, Weights *g) {
  EACH(l, L) {
    __auto_type a = &layers[l];
    SUM_UP(g->query[l], a->query, a->attention_in);
    SUM_UP(g->key[l], a->key, a->attention_in);
    SUM_UP(g->value[l], a->value, a->attention_in);
    SUM_UP(g->output[l], a->output, a->output_in);
    SUM_UP(g->gate[l], a->gate, a->ffn_in);
    SUM_UP(g->up[l], a->up, a->ffn_in);
    SUM_UP(g->down[l], a->down, a->down_in);
  }
  SUM_UP(g->head, head, head_in);
}

// The mean loss of sequences of T + 1 bytes. If there is a `g`, it gets the gradient.
double loss(const Weights *w, Weights *g, const uint8_t *tokens, int count) {
  EACH(l, L) {
    __auto_type a = &layers[l];
    PACK(a->query, w->query[l]), PACK(a->key, w->key[l]), PACK(a->value, w->value[l]);
    PACK(a->output, w->output[l]), PACK(a->gate, w->gate[l]), PACK(a->up, w->up[l]);
    PACK(a->down, w->down[l]);
  }
  PACK(head, w->head);
  if (g) {
    memset(g->attention_norm, 0, sizeof g->attention_norm), memset(g->ffn_norm, 0, sizeof g->ffn_norm);
    memset(g->embedding, 0, sizeof g->embedding), memset(g->final_norm, 0, sizeof g->final_norm);
  }
  double nats = 0;
  EACH(n, count) {
    slot = n % GROUP;
    nats += forward(w, tokens + n * (T + 1), 1.f / (count * T));
    if (!g) continue;
    backward(w, g, tokens + n * (T + 1), 1.f / (count * T));
    if (slot == GROUP - 1 || n == count - 1) n < GROUP ? sum_up(0, g) : sum_up(ADDING, g);
  }
  return nats / (count * T);
}
