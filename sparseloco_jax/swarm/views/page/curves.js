// The loss, drawn by uPlot, with the founder's changes marked above it.

const curve = { plot: null, looks: null, points: [], pointed: null };
const BADGE = 21;
const undone = (round) => data.events.some((e) => known(e.back_to) && e.back_to < round && round < e.round);

// uPlot needs rising places. Tokens fall in a rollback, so there the undone rounds are left out.
function placed(axis) {
  const all = data.curve.round.map((_, n) =>
    Object.fromEntries(Object.entries(data.curve).map(([name, column]) => [name, column[n]])));
  const points = [];
  for (const point of all.reverse()) {
    const next = points.at(-1)?.x ?? Infinity;
    const blank = !known(point.train_loss ?? point.val_loss);
    const x = point[axis] ?? (blank && points.length ? next : null);
    if (known(x) && x <= next && !(axis === "tokens" && undone(point.round))) points.push({ ...point, x });
  }
  return points.reverse();
}

const placeOf = (round) => view.axis === "round"
  ? round
  : (curve.points.findLast((point) => point.round <= round) ?? curve.points[0]).x;
const roundAt = (x) => (curve.points.find((point) => point.x >= x) ?? curve.points.at(-1)).round;

// Where several rounds share a few pixels, the pointer takes the nearest value, such as a spike.
function nearest(plot) {
  const { left, top, idx } = plot.cursor;
  if (!known(idx) || left < 0) return null;
  const distance = (n) => {
    const loss = curve.points[n].train_loss ?? curve.points[n].val_loss;
    const across = plot.valToPos(curve.points[n].x, "x") - left;
    return known(loss) ? Math.hypot(across, plot.valToPos(loss, "y") - top) : Infinity;
  };
  let best = idx;
  for (let n = plot.posToIdx(left - 4); n <= plot.posToIdx(left + 4); n++) {
    if (distance(n) < distance(best)) best = n;
  }
  return best;
}

function showPointed(plot) {
  const point = curve.points[nearest(plot)];
  if (!point) return;
  curve.pointed = point.round;
  const facts = [
    known(point.train_loss) && `training ${precise(point.train_loss)}`,
    known(point.val_loss) && `held-out ${precise(point.val_loss)}`,
    known(point.tokens) && `${compact(point.tokens)} tokens`,
    known(point.time) && new Date(1000 * point.time).toLocaleString(),
    undone(point.round) && "undone by a rollback",
  ];
  patch(byId("value"), `Round ${whole(point.round)}: ${facts.filter(Boolean).join(" · ") || "no report"}`);
}

// Badges that would cover each other move aside, and lines tie them to their places.
function drawEvents(plot) {
  const [from, to] = shownRounds();
  const [left, width] = [plot.over.offsetLeft, plot.over.offsetWidth];
  const marks = data.events
    .map((event, n) => ({ event, number: n + 1, round: Math.min(event.round, data.round) }))
    .filter(({ round }) => from <= round && round <= to)
    .map((mark) => ({ ...mark, x: left + clamp(plot.valToPos(placeOf(mark.round), "x"), 0, width) }));
  const rows = Math.max(Math.ceil(marks.length / Math.floor(width / BADGE)), 1);
  marks.forEach((mark, n) => (mark.at = Math.max(mark.x, (marks[n - rows]?.at ?? -Infinity) + BADGE)));
  for (let n = marks.length - 1; n >= 0; n--) {
    marks[n].at = Math.min(marks[n].at, marks[n + rows] ? marks[n + rows].at - BADGE : left + width);
  }
  const height = marks.length ? rows * BADGE + 6 : 0;
  byId("flags").style.height = `${height}px`;
  patch(byId("flags"), ...marks.map(({ event, number, x, at }, n) => {
    const y = (n % rows) * BADGE + 10;
    const foot = height + plot.over.offsetTop;
    return svg("g", { class: "event" },
      svg("title", {}, `Round ${whole(event.round)}: ${event.changes.join("; ")}`),
      svg("path", { d: `M${at},${y}L${x},${foot}v${plot.over.offsetHeight}` }),
      svg("circle", { cx: at, cy: y, r: 9.5 }),
      svg("text", { x: at, y: y + 3.5, "text-anchor": "middle" }, number));
  }));
}

function newPlot(width) {
  const alone = (plot, n) => {
    const losses = plot.data[n];
    return [...losses.keys()].filter((k) => known(losses[k]) && !known(losses[k - 1]) && !known(losses[k + 1]));
  };
  const line = (name) => ({
    stroke: colour(name), width: 1.5, points: { show: true, size: 4, fill: colour(name), filter: alone },
  });
  const dots = (name) => ({
    stroke: colour(name), paths: () => null, points: { show: true, size: 5, fill: colour(name) },
  });
  const rules = { stroke: colour("--rule"), width: 1 };
  const axis = { stroke: colour("--soft"), font: "11px system-ui, sans-serif", grid: rules, ticks: { show: false } };
  const wholeSteps = [...Array(19).keys()].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
  const tokens = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 5 }).format;
  const labels = (format) => ({ incrs: wholeSteps, values: (_, ticks) => ticks.map((tick) => format(tick)) });
  const along = { round: labels(whole), tokens: labels(tokens), time: { size: 42, space: 70 } }[view.axis];
  const selected = (plot) => {
    const { left, width } = plot.select;
    const [from, to] = [left, left + width].map((place) => roundAt(plot.posToVal(place, "x")));
    plot.setSelect({ width: 0, height: 0 }, false);
    if (width > 4) zoom((from + to) / 2, to - from);
  };
  const span = () => {
    const [low, high] = shownRounds().map(placeOf);
    return [low, Math.max(high, low + 1)];
  };
  return new uPlot({
    width,
    height: 260,
    padding: [8, 22, 0, 0],
    legend: { show: false },
    scales: { x: { time: view.axis === "time", range: span } },
    axes: [{ ...axis, size: 26, ...along }, { ...axis, size: 44 }],
    series: [{}, line("--unknown"), dots("--unknown"), line("--used"), dots("--val")],
    cursor: {
      y: false,
      drag: { setScale: false },
      dataIdx: (plot, series, closest) => nearest(plot) ?? closest,
      bind: { dblclick: () => () => zoom(0, Infinity) },
    },
    hooks: { setCursor: [showPointed], setSelect: [selected], draw: [drawEvents] },
  }, [[], [], [], [], []], byId("chart"));
}

function drawCurve() {
  const points = (curve.points = placed(view.axis));
  const some = points.some((point) => known(point.train_loss ?? point.val_loss));
  const looks = some && [view.axis, byId("loss").clientWidth, colour("--card")].join();
  byId("no-loss").hidden = some;
  byId("plotted").hidden = !some;
  if (looks !== curve.looks) {
    curve.plot?.destroy();
    Object.assign(curve, { looks, plot: some ? newPlot(byId("chart").clientWidth) : null });
  }
  const column = (name, wanted) => points.map((point) => (undone(point.round) === wanted ? point[name] : null));
  const losses = [true, false].flatMap((wanted) => [column("train_loss", wanted), column("val_loss", wanted)]);
  curve.plot?.setData([points.map((point) => point.x), ...losses]);

  const [from, to] = shownRounds();
  patch(byId("rounds"), `Rounds ${whole(from)} to ${whole(to)}`);
  byId("earlier").disabled = from === 0;
  byId("later").disabled = to === data.round;
  byId("closer").disabled = to - from <= FEWEST_ROUNDS;
  byId("wider").disabled = byId("all").disabled = to - from === data.round;
}

for (const [id, move, factor] of [["earlier", -0.5, 1], ["later", 0.5, 1], ["closer", 0, 1 / 3], ["wider", 0, 3], ["all", 0, Infinity]]) {
  byId(id).addEventListener("click", () => {
    const [from, to] = shownRounds();
    const onPointed = factor < 1 && known(curve.pointed) && from <= curve.pointed && curve.pointed <= to;
    zoom(onPointed ? curve.pointed : (from + to) / 2 + move * (to - from), factor * (to - from));
  });
}
byId("axis").addEventListener("change", ({ target }) => choose({ axis: target.value }));
