// The figures and lists, how old they are, and fetching them again while the page is served.

const live = data.live;
const link = { readAt: null, since: 0, heard: 0, opened: Date.now(), answers: true, stale: false };

function drawNow() {
  const count = (...states) => data.peers.filter((peer) => states.includes(peer.state)).length;
  const admitted = data.peers.length - count("revoked");
  const others = ["overdue", "unreadable", "late", "unseen", "lost", "away"].filter((state) => count(state));
  const pace = known(data.round_seconds) ? `at ${duration(data.round_seconds)} a round` : "";
  const left = link.stale ? ["–", "these figures are stale"]
    : data.state === "waiting" ? ["–", "the swarm is waiting"]
    : data.finished ? ["none", pace] : [shown(data.seconds_left, duration), pace];
  const tiles = [
    ["Round", whole(data.round), known(data.rounds) ? `of ${whole(data.rounds)}` : "no end is set"],
    ["Held-out loss", shown(data.val_loss, precise), known(data.val_round) ? `reported at round ${whole(data.val_round)}` : "none reported"],
    ["Training loss", shown(data.train_loss, precise), known(data.train_loss) ? "as reported" : "none reported"],
    ["Tokens", shown(data.tokens, compact), "all peers together"],
    ["Time left", ...left],
    ["Peers", `${count("training", "delivered", "done")} of ${admitted}`,
      others.map((state) => `${count(state)} ${state}`).join(", ") || (data.finished ? "done" : "at work")],
  ];
  patch(byId("tiles"), ...tiles.map(([name, value, note]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, value, html("small", {}, note)))));
  const state = link.stale ? "stale" : data.state;
  Object.assign(document.body.dataset, { state });
  document.title = `Swarm ${data.run.slice(0, 8)}: ${state}, round ${whole(data.round)}`;
  patch(byId("state"), state);
  patch(byId("doing"), data.doing);
  byId("progress").firstElementChild.style.width = `${data.rounds ? (100 * data.round) / data.rounds : 0}%`;
}

function drawLists() {
  const item = (key, style, badge, title, note, text) => html("li", { "data-key": key, class: style },
    html("span", { class: "badge" }, badge),
    html("div", {}, html("b", {}, title), " ", text, html("small", {}, note)));
  const or = (items, text) => (items.length ? items : [html("li", { class: "none" }, text)]);
  const events = data.events.map((event, n) => item(
    `event ${n}`, "", n + 1, known(event.back_to) ? "Rollback" : "Amendment",
    `from round ${whole(event.round)}`, event.changes.join("; ")));
  patch(byId("events"), ...or(events.reverse(), "The founder has changed nothing."));
  const exclusions = data.exclusions.map(({ key, peer, reason, count, first, last }) => item(
    `${key} ${reason.split(":")[0]}`, reason === "late" ? "late" : "", whole(count), peer ?? "",
    first === last ? `round ${whole(last)}` : `rounds ${whole(first)} to ${whole(last)}`, reason));
  const more = data.all_exclusions - exclusions.length;
  if (more) exclusions.push(html("li", { class: "none" }, `And ${whole(more)} more.`));
  patch(byId("exclusions"), ...or(exclusions, "Nobody has been left out."));
  patch(byId("commands"), ...data.commands.flatMap(([purpose, command]) =>
    [html("dt", {}, purpose), html("dd", {}, html("code", {}, command))]));
}

// It runs on the page's own clock, as neither a store nor a server that hangs will say so.
function drawAge() {
  const age = (Date.now() - link.since) / 1000;
  const stale = live && (!link.answers || "error" in data || age > 2 * data.every + 10);
  const reading = known(data.rounds_read) ? `. Reading the history: ${whole(data.rounds_read)} rounds so far` : "";
  const fresh = stale ? `Stale: last read ${duration(age)} ago` : `Live${reading}`;
  patch(byId("freshness"), live ? fresh : `As of ${new Date(data.read_at * 1000).toLocaleString()}`);
  const silent = link.answers && Date.now() - link.heard < 1000 * (data.every + 5) ? "The store" : "sparseloco swarm watch";
  // Nothing is read while nobody looks, so a page that has just come into view starts out old.
  const early = link.answers && Date.now() - link.opened < 10000;
  const why = (link.answers && data.error) || (early ? "Reading the store again." : `${silent} does not answer.`);
  const damage = `Manifests that cannot be read: rounds ${data.unreadable.join(", ")}. Run sparseloco swarm verify.`;
  const trouble = stale ? `These figures are ${duration(age)} old. ${why}` : data.unreadable.length ? damage : "";
  patch(byId("trouble"), trouble);
  byId("trouble").hidden = !trouble;
  link.stale = stale;
  drawNow();
}

function draw() {
  const peers = foundPeers();
  drawAge();
  drawLists();
  drawPeers(peers);
  drawCurve();
  drawGrid(peers);
  document.body.dataset.round = data.round;
}

async function show(newer) {
  await unpackMarks(newer.marks);
  // The age is the server's, so the two clocks need not agree.
  const isNew = newer.read_at !== link.readAt;
  if (isNew) link.since = Date.now() - 1000 * (newer.age ?? 0);
  Object.assign(link, { readAt: newer.read_at, answers: true, heard: Date.now() });
  data = newer;
  if (isNew) draw();
}

async function follow() {
  if (!document.hidden) {
    const answer = fetch("data.json", { signal: AbortSignal.timeout(30000) });
    const newer = await answer.then((got) => got.json()).catch(() => null);
    if (newer) await show(newer);
    else link.answers = false;
    drawAge();
  }
  const soon = known(data.rounds_read) || link.stale || document.hidden;
  setTimeout(follow, 1000 * (soon ? Math.min(data.every, 1) : data.every));
}

let drawnAt = innerWidth;
addEventListener("resize", () => {
  if (drawnAt !== innerWidth) draw();
  drawnAt = innerWidth;
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
document.addEventListener("visibilitychange", () => (link.opened = Date.now()));
recall();
patch(byId("run"), data.run.slice(0, 8));
patch(byId("store"), data.store);
byId("joining").open = data.round === 0;
show(data).then(() => {
  if (!live) return;
  setInterval(drawAge, 1000);
  follow();
});
