// Numbers over time. A line has at most two points for each of its buckets, the least and the greatest, so it keeps
// every spike however long the episode is.
const BUCKETS = 500;
const SPLIT_UP_TO = 32;
const hues = new Map();
const plotChoices = new Map(); // By group: whether it is split, and which dimension is shown alone. They outlast an episode.

/** A name keeps its colour in every plot and episode. */
function colourOf(name) {
  if (!hues.has(name)) hues.set(name, (222 + hues.size * 137.508) % 360);
  return `--c: hsl(${hues.get(name).toFixed(0)}, 72%, var(--shade))`;
}

function columnsOf({ data, names }) {
  const values = new Float32Array(fromBase64(data));
  const rows = values.length / names.length;
  return names.map((_, dim) => values.subarray(dim * rows, (dim + 1) * rows));
}

/** Groups of dimensions, each with its lines. The action and the state of one joint are one dimension. */
function groupsOf({ series, clipped }) {
  const groups = series.map((own) => ({
    ...own,
    keys: [own.key],
    dims: columnsOf(own).map((values, dim) => {
      const cuts = clipped.filter((cut) => cut.key === own.key && cut.isInSourceUnits && cut.frames[dim]);
      const name = own.isNamed ? own.names[dim] : own.names[dim] && `[${own.names[dim]}]`;
      return { name, lines: [{ key: own.key, values }], cuts: cuts.map((cut) => columnsOf(cut)[dim]) };
    }),
  }));
  for (const action of groups.filter(({ role }) => role === "action")) {
    for (const state of groups.filter(({ role, dims }) => role === "state" && dims.length)) {
      const byName = state.dims.map(({ name }) => action.isNamed && state.isNamed && action.dims.find((dim) => dim.name === name));
      const isAlike = !byName.some(Boolean) && state.names.length === action.dims.length && action.keys.length === 1 && !(action.isNamed && state.isNamed);
      const partners = isAlike ? action.dims : byName;
      state.dims = state.dims.filter((dim, number) => {
        if (!partners[number]) return true;
        partners[number].lines.push({ ...dim.lines[0], isState: true });
        partners[number].cuts.push(...dim.cuts);
        if (!action.isNamed) partners[number].name = dim.name;
        return false;
      });
      if (partners.some(Boolean)) action.keys.push(state.key);
    }
  }
  const rank = ({ role, isBookkeeping }) => (role === "action" ? 0 : role === "state" ? 1 : isBookkeeping ? 3 : 2);
  return groups.filter(({ dims }) => dims.length).sort((a, b) => rank(a) - rank(b));
}

function extent(lines) {
  let [low, high] = [Infinity, -Infinity];
  for (const { values } of lines) {
    for (const value of values) {
      if (value < low && value > -Infinity) low = value;
      if (value > high && value < Infinity) high = value;
    }
  }
  return low <= high ? [low, high] : [0, 0];
}

/** `across` gives a row's place from 0 to 1000. A value that is no number breaks the line. */
function pathOf(values, across, [low, high]) {
  const step = Math.ceil(values.length / BUCKETS);
  let [path, pen] = ["", "M"];
  for (let start = 0; start < values.length; start += step) {
    let [least, most, isBroken] = [-1, -1, false];
    for (let row = start; row < Math.min(start + step, values.length); row++) {
      if (!Number.isFinite(values[row])) isBroken = true;
      else {
        if (least < 0 || values[row] < values[least]) least = row;
        if (most < 0 || values[row] > values[most]) most = row;
      }
    }
    for (const row of least < 0 ? [] : new Set([Math.min(least, most), Math.max(least, most)])) {
      const height = high > low ? 94 - (88 * (values[row] - low)) / (high - low) : 50;
      path += `${pen}${across(row).toFixed(1)} ${height.toFixed(1)}`;
      pen = "L";
    }
    if (isBroken) pen = "M";
  }
  return path;
}

class Plots {
  constructor(episode, scrub) {
    Object.assign(this, { episode, scrub, readouts: new Map(), row: 0 });
    this.across = (row) => (1000 * (episode.sampled?.[row] ?? row)) / Math.max(1, episode.length - 1);
    // Only what is in sight is drawn and kept up to date.
    this.inSight = new Set();
    this.observer = new IntersectionObserver((entries) => entries.forEach((entry) => this.notice(entry)), { rootMargin: "200px" });
    const groups = groupsOf(episode);
    for (const { name } of groups.flatMap(({ dims }) => dims)) colourOf(name);
    const [shown, counters] = [false, true].map((wanted) => groups.filter(({ isBookkeeping }) => isBookkeeping === wanted));
    this.node = h("div.groups", {},
      shown.map((group) => this.card(group)),
      counters.length > 0 && h("details.wide", {}, h("summary", {}, "Counters and flags"), h("div.groups", {}, counters.map((group) => this.card(group)))),
    );
  }

  notice({ target, isIntersecting }) {
    if (!isIntersecting) return this.inSight.delete(target);
    this.inSight.add(target);
    if (!this.readouts.has(target)) target.draw();
    this.show(this.frame ?? 0);
  }

  card(group) {
    const isJoint = ["action", "state"].includes(group.role);
    if (!plotChoices.has(group.key)) plotChoices.set(group.key, { isSplit: isJoint && group.dims.length <= SPLIT_UP_TO, alone: null });
    const card = h(`figure.card.group.${isJoint || group.dims.length > 8 ? "wide" : ""}`, { "data-key": group.key }, h("figcaption", {}, h("code", {}, group.key)));
    card.draw = () => this.drawCard(card, group, plotChoices.get(group.key));
    this.observer.observe(card);
    return card;
  }

  drawCard(card, group, choice) {
    const readouts = [];
    const choose = (change) => () => (Object.assign(choice, change), card.draw(), this.show(this.frame ?? 0));
    const label = (dim, number) => {
      const values = dim.lines.map(({ key, values, isState }) => {
        const node = h(isState ? "i" : "b", { title: key });
        readouts.push([node, values]);
        return node;
      });
      const attributes = { type: "button", style: colourOf(dim.name), "aria-pressed": choice.alone === number, title: "Show it alone" };
      return h("button.dim", { ...attributes, onclick: choose({ alone: choice.alone === number ? null : number }) }, h("span", {}, dim.name || "value"), values);
    };
    const isSplit = choice.isSplit && choice.alone === null && group.dims.length > 1;
    const [main, ...others] = group.keys;
    fill(card,
      h("figcaption", {},
        h("span.keys", {}, h(others.length ? "code.solid" : "code", {}, main), others.map((key) => h("code.dotted", {}, key)), group.unit && h("span.about", {}, group.unit)),
        choice.alone !== null
          ? button("Show all", choose({ alone: null }))
          : group.dims.length > 1 && button(isSplit ? "One plot" : "A plot for each", choose({ isSplit: !choice.isSplit })),
      ),
      isSplit
        ? h("div.multiples", {}, group.dims.map((dim, number) => h("div", {}, label(dim, number), this.plot([dim]))))
        : [this.plot(choice.alone === null ? group.dims : [group.dims[choice.alone]]), h("div.legend", {}, group.dims.map(label))],
    );
    this.readouts.set(card, { readouts, cursors: [...card.querySelectorAll(".cursor")] });
  }

  plot(dims) {
    const ends = extent(dims.flatMap(({ lines }) => lines));
    const ticks = (values) => [...new Set(range(values.length).filter((row) => values[row]).map((row) => Math.round(this.across(row))))];
    const paths = dims.map(({ name, lines, cuts }) => [
      cuts.map((values) => h("path.clipped", { d: ticks(values).map((x) => `M${x} 0V100`).join("") })),
      lines.map(({ values, isState }) => h(`path.${isState ? "state" : ""}`, { d: pathOf(values, this.across, ends), style: colourOf(name) })),
    ]);
    const drawing = h("svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none", "aria-hidden": true }, paths);
    const plot = h("div.plot", {}, drawing, h("small", {}, number(ends[1])), h("small", {}, number(ends[0])), h("i.outside"), h("i.cursor"));
    this.scrub(plot);
    return plot;
  }

  show(frame) {
    this.frame = frame;
    const row = this.episode.sampled ? latest(this.episode.sampled, frame) : frame;
    const transform = `translateX(${(100 * frame) / Math.max(1, this.episode.length - 1)}%)`;
    for (const card of this.inSight) {
      const { readouts, cursors } = this.readouts.get(card);
      for (const [node, values] of readouts) node.textContent = number(values[row]);
      for (const cursor of cursors) cursor.style.transform = transform;
    }
  }
}
