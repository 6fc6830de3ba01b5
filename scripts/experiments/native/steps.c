// A replica's inner steps, with the trainer's AdamW or Muon.
#include "gradient.h"

typedef struct { float b1, b2, weight_decay, clip_norm, muon; } Settings;
typedef struct { Settings set; float rate, clip; int count; } Step;

static float squares(const float *x, int n) {
  Floats sums[4] = {};
  float total = 0;
  for (int i = 0; i < n / 16; i += 2) EACH(j, 2) sums[j] += ((Floats *)x)[i + j] * ((Floats *)x)[i + j];
  EACH(i, 16) total += sums[0][i] + sums[1][i];
  return total;
}

// The corrected mean is a·m + b·g. Muon takes it with Nesterov's step, also for its AdamW.
static void corrections(float beta, int count, int nesterov, float *a, float *b) {
  *a = nesterov ? beta / (1 - pow(beta, count + 1)) : 1 / (1 - pow(beta, count));
  *b = nesterov ? (1 - beta) / (1 - pow(beta, count)) : 0;
}

static void adam(Step s, int n, float decay, float *restrict w, float *restrict m, float *restrict v, const float *restrict g) {
  float a, b, c = 1 / (1 - pow(s.set.b2, s.count));
  corrections(s.set.b1, s.count, s.set.muon, &a, &b);
  EACH(i, n) {
    float clipped = s.clip * g[i];
    m[i] += (1 - s.set.b1) * (clipped - m[i]), v[i] += (1 - s.set.b2) * (clipped * clipped - v[i]);
    w[i] -= s.rate * ((a * m[i] + b * clipped) / (sqrtf(c * v[i]) + 1e-8f) + decay * w[i]);
  }
}

// Five Newton-Schulz steps on the matrix turned upright, as [tall][D].
INLINE void muon(Step s, int rows, int columns, float *restrict w, float *restrict m, const float *restrict g) {
  static float room[2][F * D] __attribute__((aligned(64))), gram[D * D] __attribute__((aligned(64)));
  static float factor[D * D] __attribute__((aligned(64)));
  float a, b, *y = room[0], *next = room[1], *swap;
  const int tall = rows * columns / D, down = columns > rows ? 1 : D, across = columns > rows ? D : 1;
  corrections(0.95f, s.count, 1, &a, &b);
  EACH(i, tall * D) m[i] += 0.05f * (s.clip * g[i] - m[i]), next[i] = a * m[i] + b * s.clip * g[i];
  float unit = 1 / (sqrtf(squares(next, tall * D)) + 1e-8f);
  EACH(i, rows) EACH(j, columns) y[i * down + j * across] = unit * next[i * columns + j];
  EACH(turn, 5) {
    for (int n = 0; n < D; n += 32) product(0, D, tall, gram + n, D, y, 1, D, y + n, D);
    for (int n = 0; n < D; n += 32) product(0, D, D, factor + n, D, gram, D, 1, gram + n, D);
    EACH(i, D * D) factor[i] = 2.0315f * factor[i] - 4.775f * gram[i];
    EACH(i, D) factor[i * D + i] += 3.4445f;
    for (int n = 0; n < D; n += 32) product(0, tall, D, next + n, D, y, D, 1, factor + n, D);
    swap = y, y = next, next = swap;
  }
  EACH(i, rows) EACH(j, columns)
  w[i * columns + j] -= s.rate * (0.2f * sqrtf(tall) * y[i * down + j * across] + s.set.weight_decay * w[i * columns + j]);
}

#define ADAM(name, decay) adam(s, sizeof w->name / 4, decay, (float *)w->name, (float *)m->name, (float *)v->name, (float *)g.name)
#define MATRICES(name, rows, columns) \
  if (set->muon) EACH(l, L) muon(s, rows, columns, w->name[l], m->name[l], g.name[l]); else ADAM(name, set->weight_decay)

// Steps `first` to `end` of a run, whose rates and whose batches of `batch` sequences are given.
void steps(Weights *w, Weights *m, Weights *v, const uint8_t *tokens, const float *rates,
           const Settings *set, int batch, int first, int end) {
  static Weights g;
  for (int step = first; step < end; step++) {
    loss(w, &g, tokens + (long)step * batch * (T + 1), batch);
    float norm = sqrtf(squares((float *)&g, sizeof g / 4));
    Step s = {*set, rates[step], set->clip_norm && norm > set->clip_norm ? set->clip_norm / norm : 1, step + 1};
    ADAM(attention_norm, 0), ADAM(ffn_norm, 0), ADAM(final_norm, 0);
    ADAM(embedding, set->weight_decay), ADAM(head, set->weight_decay);
    MATRICES(query, D, D);
    MATRICES(key, D, D);
    MATRICES(value, D, D);
    MATRICES(output, D, D);
    MATRICES(gate, D, F);
    MATRICES(up, D, F);
    MATRICES(down, F, D);
  }
}
