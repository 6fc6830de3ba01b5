// The figures, tables and lists, and fetching them again while the page is served.

let current = JSON.parse(byId("data").textContent);
const live = current.live;

function showNow(data) {
  const admitted = data.peers.filter((peer) => peer.state !== "revoked");
  const active = admitted.filter((peer) => peer.state !== "away");
  const tiles = [
    ["Round", whole(data.round), known(data.rounds) ? `of ${whole(data.rounds)}` : "no end is set"],
    ["Held-out loss", shown(data.val_loss, precise), known(data.val_round) ? `reported at round ${whole(data.val_round)}` : "none reported"],
    ["Training loss", shown(data.train_loss, precise), known(data.train_loss) ? "as reported" : "none reported"],
    ["Tokens", shown(data.tokens, compact), "all peers together"],
    ["Time left", data.finished ? "none" : shown(data.seconds_left, duration), known(data.round_seconds) ? `at ${duration(data.round_seconds)} a round` : ""],
    ["Peers", whole(active.length), data.finished ? "admitted" : `in this round, of ${whole(admitted.length)}`],
  ];
  byId("tiles").replaceChildren(...tiles.map(([name, value, note]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, value, html("small", {}, note)))));
  byId("doing").textContent = data.doing;
  byId("progress").firstElementChild.style.width = `${data.rounds ? (100 * data.round) / data.rounds : 0}%`;
}

// The seconds of a peer's last round: from its report, or else from its last payload.
function timings({ reported, last }) {
  const compute = reported?.compute_seconds ?? last?.training_seconds ?? 0;
  const sync = reported?.sync_seconds ?? last?.exchange_seconds ?? 0;
  return { compute, sync, other: Math.max((reported?.seconds ?? 0) - compute - sync, 0) };
}

function showPeers(data) {
  const total = (peer) => Object.values(timings(peer)).reduce((sum, part) => sum + part);
  const bar = (peer) => html("div", {}, ...Object.entries(timings(peer)).map(([part, seconds]) =>
    html("i", { class: part, title: duration(seconds), style: `width: ${(100 * seconds) / total(peer) || 0}%` })));
  const seen = (peer) => known(peer.last_seen)
    ? `${duration(data.read_at - peer.last_seen)} ago`
    : known(peer.last_seen_round) ? `round ${whole(peer.last_seen_round)}` : "–";
  const speed = ({ last }) => (last?.training_seconds ? compact(last.tokens / last.training_seconds) : "–");
  const columns = [
    ["Peer", "", (peer) => peer.name],
    ["State", "", (peer) => html("span", { class: `state ${peer.state}` }, peer.state)],
    ["Last seen", "", seen],
    ["Its last round", "time", bar],
    ["Took", "number minor", (peer) => (total(peer) ? duration(total(peer)) : "–")],
    ["Tokens/s", "number minor", speed],
    ["Loss", "number minor", (peer) => shown(peer.reported?.train_loss, precise)],
    [`Used, of last ${data.rounds_shown}`, "number minor", (peer) => peer.used],
    ["Rating", "number", (peer) => shown(peer.rating, (rating) => rating.toFixed(1))],
  ];
  byId("peers").replaceChildren(
    html("tr", {}, ...columns.map(([name, style]) => html("th", { class: style }, name))),
    ...data.peers.map((peer) =>
      html("tr", {}, ...columns.map(([, style, cell]) => html("td", { class: style }, cell(peer))))),
  );
}

function showLists(data) {
  const item = (style, badge, title, note, text) => html("li", { class: style },
    html("span", { class: "badge" }, badge),
    html("div", {}, html("b", {}, title), " ", text, html("small", {}, note)));
  const or = (items, text) => (items.length ? items : [html("li", { class: "none" }, text)]);
  const events = data.events.map((event, n) => item(
    "", n + 1, known(event.back_to) ? "Rollback" : "Amendment",
    `from round ${whole(event.round)}`, event.changes.join("; ")));
  byId("events").replaceChildren(...or(events.reverse(), "The founder has changed nothing."));
  const exclusions = data.exclusions.map(({ peer, reason, count, first, last }) => item(
    reason === "late" ? "late" : "", whole(count), peer ?? "",
    first === last ? `round ${whole(last)}` : `rounds ${whole(first)} to ${whole(last)}`, reason));
  const more = data.all_exclusions - exclusions.length;
  if (more) exclusions.push(html("li", { class: "none" }, `And ${whole(more)} more.`));
  byId("exclusions").replaceChildren(...or(exclusions, "Nobody has been left out."));
}

function showTrouble(message) {
  Object.assign(byId("trouble"), { textContent: message ?? "", hidden: !message });
}

async function show(data) {
  const time = new Date(data.read_at * 1000);
  const reading = known(data.rounds_read) ? `. Reading the history: ${whole(data.rounds_read)} rounds so far` : "";
  document.title = `Swarm ${data.run.slice(0, 8)}, round ${whole(data.round)}`;
  byId("run").textContent = data.run.slice(0, 8);
  byId("freshness").textContent = live ? `Live, read at ${time.toLocaleTimeString()}${reading}` : `As of ${time.toLocaleString()}`;
  const damage = `Manifests that cannot be read: rounds ${data.unreadable.join(", ")}. Run sparseloco swarm verify.`;
  showTrouble(data.error ?? (data.unreadable.length ? damage : null));
  showNow(data);
  showPeers(data);
  showLists(data);
  drawCurve(byId("by-tokens"), data, "tokens");
  drawCurve(byId("by-time"), data, "time");
  await showGrid(data);
  document.body.dataset.round = data.round;
}

async function follow() {
  if (!document.hidden) {
    const data = await fetch("data.json").then((answer) => answer.json()).catch(() => null);
    if (data) await show((current = data));
    else showTrouble("sparseloco swarm watch does not answer, so these figures are old.");
  }
  setTimeout(follow, 1000 * (known(current.rounds_read) ? Math.min(current.every, 1) : current.every));
}

let drawnAt = innerWidth;
addEventListener("resize", () => {
  if (drawnAt !== innerWidth) show(current);
  drawnAt = innerWidth;
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => show(current));
show(current).then(() => live && follow());
