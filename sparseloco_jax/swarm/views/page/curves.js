// Loss against tokens or time, with the founder's changes marked.

function ticks(low, high, most) {
  const rough = (high - low) / most;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  const count = Math.min(Math.floor(high / step) - first + 1, most + 1);
  return Array.from({ length: count }, (_, n) => Number(((first + n) * step).toPrecision(12)));
}

// Runs of points that a line may join. An absence, a pause or a rollback leaves a gap.
function stretches(data) {
  const rollbacks = data.events.filter((event) => known(event.back_to));
  const pace = (a, b) => (b.time - a.time) / (b.round - a.round);
  const timed = data.curve.filter((point) => known(point.time));
  const paces = timed.slice(1).map((point, n) => pace(timed[n], point)).sort((a, b) => a - b);
  const pause = 10 * paces[paces.length >> 1];
  const found = [];
  let before = null;
  for (const point of data.curve) {
    if (!known(point.train_loss) && !known(point.val_loss)) {
      before = null;
      continue;
    }
    const undone = rollbacks.some((e) => e.back_to < point.round && point.round < e.round);
    const jumped = before && rollbacks.some((e) => before.round < e.round && e.round <= point.round);
    if (!before || jumped || pace(before, point) > pause) found.push({ undone, points: [] });
    else if (undone !== found.at(-1).undone) found.push({ undone, points: [before] });
    found.at(-1).points.push(point);
    before = point;
  }
  return found;
}

function drawCurve(box, data, axis) {
  const points = data.curve.filter((p) => known(p[axis]) && known(p.train_loss ?? p.val_loss));
  if (!points.length) {
    box.replaceChildren(html("p", { class: "none" }, "No peer has reported a loss."));
    return;
  }
  const [width, height, left, right, top, bottom] = [box.clientWidth, 230, 38, 12, 22, 22];
  const places = points.map((point) => point[axis]);
  const start = axis === "time" ? Math.min(...places) : 0;
  const extent = Math.max(...places) - start || 1;
  // The first rounds of a long run would squeeze all the others into a line.
  const later = points.filter((point) => point.round > data.round / 50);
  const lossesOf = (some) => some.flatMap((p) => [p.train_loss, p.val_loss]).filter(known);
  const least = Math.min(...lossesOf(points));
  const most = Math.max(...lossesOf(later.length > 20 ? later : points));
  const margin = (most - least) / 20 || 0.5;
  const [low, high] = [least - margin, most + margin];
  const x = (value) => (left + ((value - start) / extent) * (width - left - right)).toFixed(1);
  const y = (loss) => (top + ((high - loss) / (high - low)) * (height - top - bottom)).toFixed(1);

  const chart = svg("svg", { width, height, role: "img", "aria-label": `Loss against ${axis}` });
  for (const loss of ticks(low, high, 6)) {
    chart.append(
      svg("line", { class: "rule", x1: left, x2: width - right, y1: y(loss), y2: y(loss) }),
      svg("text", { x: left - 6, y: y(loss), dy: 4, "text-anchor": "end" }, loss),
    );
  }
  const [size, unit] = axis === "time" ? unitOf(extent) : [1, ""];
  for (const tick of ticks(0, extent / size, Math.max(3, Math.floor(width / 70)))) {
    const label = `${compact(tick)} ${unit}`.trim();
    chart.append(svg("text", { x: x(start + tick * size), y: height - 5, "text-anchor": "middle" }, label));
  }

  const inner = height - top - bottom;
  const plot = svg("svg", { y: top, width, height: inner, viewBox: `0 ${top} ${width} ${inner}` });
  const dense = points.filter((point) => known(point.val_loss)).length > width / 12;
  const parts = stretches(data).sort((a, b) => b.undone - a.undone);
  for (const { undone, points: stretch } of parts) {
    const placed = (name) =>
      stretch.filter((p) => known(p[axis]) && known(p[name])).map((p) => `${x(p[axis])},${y(p[name])}`);
    const [line, dots, fate] = [placed("train_loss"), placed("val_loss"), undone ? " undone" : ""];
    if (line.length) plot.append(svg("path", { class: `train${fate}`, d: `M${line.join("L")}h0` }));
    const style = `val${dense ? " dense" : ""}${fate}`;
    if (dots.length) plot.append(svg("path", { class: style, d: dots.map((dot) => `M${dot}h0`).join("") }));
  }
  chart.append(plot);

  data.events.forEach((event, n) => {
    const at = data.curve.findLast((point) => point.round <= event.round && known(point[axis]));
    if (event.round > data.round) return;
    const place = x(Math.min(Math.max(at ? at[axis] : start, start), start + extent));
    chart.append(svg("g", { class: "event" },
      svg("title", {}, `Round ${whole(event.round)}: ${event.changes.join("; ")}`),
      svg("line", { x1: place, x2: place, y1: top - 4, y2: height - bottom }),
      svg("circle", { cx: place, cy: 9, r: 8 }),
      svg("text", { x: place, y: 12.5, "text-anchor": "middle" }, n + 1),
    ));
  });
  box.replaceChildren(chart);
}
