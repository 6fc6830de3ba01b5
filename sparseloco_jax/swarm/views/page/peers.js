// The table of peers, its search and its order, and the peer that is chosen.

// Those that need the founder's attention come first.
const STATES = ["overdue", "unreadable", "lost", "late", "unseen", "away", "training", "delivered", "done", "revoked"];
const byName = new Intl.Collator("en", { numeric: true }).compare;

// The seconds of a peer's last round: from its report, or else from its last payload.
function timings({ reported, last }) {
  const compute = reported?.compute_seconds ?? last?.training_seconds ?? 0;
  const sync = reported?.sync_seconds ?? last?.exchange_seconds ?? 0;
  return { compute, sync, other: Math.max((reported?.seconds ?? 0) - compute - sync, 0) };
}

const took = (peer) => Object.values(timings(peer)).reduce((sum, part) => sum + part) || null;
const speed = ({ last }) => (last?.training_seconds ? last.tokens / last.training_seconds : null);
const rating = (value) => value.toFixed(1);

const bar = (peer) => html("div", {}, ...Object.entries(timings(peer)).map(([part, seconds]) =>
  html("i", { class: part, title: duration(seconds), style: `width: ${(100 * seconds) / took(peer) || 0}%` })));

const seen = (peer) => known(peer.last_seen)
  ? `${duration(data.read_at - peer.last_seen)} ago`
  : shown(peer.last_seen_round, (round) => `round ${whole(round)}`);

// By the name in the address: the heading, the style, what is sorted, and how it is shown.
const COLUMNS = new Map([
  ["name", ["Peer", "", (p) => p.name, (name) => html("button", {}, name)]],
  ["state", ["State", "", (p) => STATES.indexOf(p.state), (_, p) => html("span", { class: `state ${p.state}` }, p.state)]],
  ["seen", ["Last seen", "minor", (p) => p.last_seen_round, (_, p) => seen(p)]],
  ["round", ["Its last round", "time minor", (p) => took(p) && timings(p).compute, (_, p) => bar(p)]],
  ["took", ["Took", "number minor", took, duration]],
  ["speed", ["Tokens/s", "number", speed, compact]],
  ["loss", ["Loss", "number minor", (p) => p.reported?.train_loss, precise]],
  ["used", ["Used", "number minor", (p) => p.used, (used) => `${used} of ${data.rounds_shown}`]],
  ["rating", ["Rating", "number", (p) => p.rating, rating]],
]);

// Those that the search finds, in order. Whoever has no figure comes last, either way.
function foundPeers() {
  const text = view.search.trim().toLowerCase();
  const found = data.peers.filter(({ name, key, state }) =>
    name.toLowerCase().includes(text) || state === text || (text.length >= 6 && key.startsWith(text)));
  const value = COLUMNS.get(view.sort)?.[2];
  const order = (a, b) => (view.down ? -1 : 1) * (view.sort === "name" ? byName(a, b) : a - b);
  return !value ? found : found.sort((p, q) => {
    const [a, b] = [value(p), value(q)];
    return known(a) && known(b) ? order(a, b) : known(b) - known(a);
  });
}

function drawPeers(peers) {
  const heading = ([id, [name, style]]) => html("th",
    { class: style, "aria-sort": view.sort !== id ? "none" : view.down ? "descending" : "ascending" },
    html("button", { "data-sort": id }, name));
  const row = (peer) => html("tr", { "data-key": peer.key, class: peer.key === view.peer ? "chosen" : "" },
    ...[...COLUMNS.values()].map(([, style, value, format]) =>
      html("td", { class: style }, shown(value(peer), (figure) => format(figure, peer)))));
  patch(byId("peers").tHead, html("tr", {}, ...[...COLUMNS].map(heading)));
  patch(byId("peers").tBodies[0], ...peers.map(row));
  patch(byId("found"), `${peers.length < data.peers.length ? `${peers.length} of ` : ""}${data.peers.length}`);

  const peer = data.peers.find(({ key }) => key === view.peer);
  byId("chosen").hidden = !peer;
  if (!peer) return;
  const faults = data.exclusions.filter(({ key }) => key === peer.key);
  const facts = [
    [peer.name, `${peer.state}; ${peer.seals ? "may seal" : "may not seal"}`],
    ["Key", html("code", {}, peer.key)],
    ...(peer.outbox ? [["Outbox", html("code", {}, peer.outbox)]] : []),
    ["Last seen", seen(peer)],
    ["Used", `in ${peer.used} of the last ${data.rounds_shown} rounds`],
    ...(peer.last ? [["A round's traffic", `${compact(peer.last.bytes)} bytes up, ${compact(peer.last.bytes_received)} down`]] : []),
    ["Rating", shown(peer.rating, (value) => `${rating(value)}, from ${whole(peer.scored)} scored rounds`)],
    ...faults.map(({ reason, count }) => ["Left out", `${whole(count)} × ${reason}`]),
  ];
  patch(byId("chosen"), ...facts.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

byId("search").addEventListener("input", ({ target }) => choose({ search: target.value }));
byId("peers").addEventListener("click", ({ target }) => {
  const [sort, key] = [target.dataset.sort, target.closest("tr")?.dataset.key];
  if (sort) choose({ sort, down: sort === view.sort && !view.down ? 1 : "" });
  else if (key) choose({ peer: key === view.peer ? "" : key });
});
