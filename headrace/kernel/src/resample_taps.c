// The weights of the antialiased resize, rounded as Pillow rounds them.
#include "resample.h"

static double filter(double x, bool is_cubic) {
    x = x < 0 ? -x : x;
    if (!is_cubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

bool make_taps(Taps *taps, Axis axis, bool is_cubic, bool is_reversed, Buffer *memory) {
    double step = (double)axis.source / axis.resized, widening = step < 1 ? 1 : step;
    double reach = (is_cubic ? 2 : 1) * widening, narrowing = 1 / widening;
    int most_samples = smaller((int)(2 * reach) + 1, axis.source), most_pairs = most_samples / 2 + 1;
    size_t span_count = (size_t)axis.count + SPARE_SPANS, weight_count = (size_t)axis.count * most_pairs;
    size_t bytes = span_count * sizeof(Span) + weight_count * sizeof(WeightPair) + most_samples * sizeof(double);
    Span *spans = reserve(memory, bytes);
    if (!spans) return false;
    memset(spans, 0, bytes);
    WeightPair *weights = (WeightPair *)(spans + span_count);
    double *shares = (double *)(weights + weight_count);

    *taps = (Taps){.most_pairs = most_pairs, .spans = spans};
    for (int i = 0; i < axis.count; i++, weights += most_pairs) {
        double centre = (axis.first + i + 0.5) * step, total = 0;
        int start = larger((int)(centre - reach + 0.5), 0);
        int used = smaller(smaller((int)(centre + reach + 0.5), axis.source) - start, most_samples);
        if (!i) taps->start = start;
        int offset = start - taps->start, lead = offset % 2;  // a span may begin in the middle of a pair
        for (int k = 0; k < used; k++) total += shares[k] = filter((k + start - centre + 0.5) * narrowing, is_cubic);
        for (int k = 0; k < used; k++) {
            double share = shares[k] / total;
            int weight = (int)(share * (1 << WEIGHT_BITS) + (share < 0 ? -0.5 : 0.5));
            WeightPair *pair = weights + (lead + k) / 2;
            pair->high[(lead + k) % 2] = weight >> LOW_BITS;
            pair->low[(lead + k) % 2] = weight & ((1 << LOW_BITS) - 1);
        }
        spans[is_reversed ? axis.count - 1 - i : i] = (Span){offset / 2, divide_up(lead + used, 2), weights};
        taps->length = larger(taps->length, offset + used);
    }
    return true;
}
