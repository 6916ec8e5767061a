// The list of episodes. Only the rows in sight exist, so its cost does not depend on how many there are.
const ROW_HEIGHT = 68;
const TALLEST_LIST = 8e6; // Browsers cut an element off at some height, so past this the list scrolls faster.

const list = {
  lengths: [],
  tasks: [],
  idle: [],
  jerk: [],
  flags: new Map(),
  known: snapshot ? new Set(Object.keys(snapshot.episodes).map(Number)) : null,
  order: [],
  selected: new Set(),
  anchor: null,
  nodes: new Map(),
  thumbnails: new Map(),
  loading: 0,

  sorts: {
    "In order": null,
    "Most findings": (p) => (list.flags.get(p) ?? []).reduce((sum, code) => sum + (about.codes[code][0] === "error" ? 100 : 1), 0),
    "Most idle": (p) => list.idle[p],
    Jerkiest: (p) => list.jerk[p],
    Longest: (p) => list.lengths[p],
    Shortest: (p) => (list.lengths[p] == null ? null : -list.lengths[p]),
  },

  filters: new Map([
    ["All", null],
    ...(snapshot ? [["In this report", (p) => source.has(p)]] : []),
    ["With findings", (p) => list.flags.has(p)],
    ["Without findings", (p) => !list.flags.has(p)],
    ...(snapshot ? [] : [
      ["Kept", (p) => !edits.of(p).drop],
      ["Dropped", (p) => edits.of(p).drop],
      ["Successes", (p) => edits.of(p).success === true],
      ["Failures", (p) => edits.of(p).success === false],
      ["Edited", (p) => edits.decided.has(p)],
      ["Not edited", (p) => !edits.decided.has(p)],
    ]),
    ...(about.spans.length > 1 ? about.spans.map(([split]) => [`Split: ${split}`, (p) => placeOf(p).split === split]) : []),
  ]),

  start() {
    fill($("sort"), Object.keys(this.sorts).map((name) => h("option", {}, name)));
    fill($("filter"), [...this.filters.keys()].map((name) => h("option", { value: name }, name)));
    if (snapshot) $("filter").value = "In this report";
    for (const id of ["search", "filter", "sort"]) $(id).addEventListener("input", () => this.refind());
    $("list").addEventListener("scroll", () => this.draw(), { passive: true });
    new ResizeObserver(() => this.draw()).observe($("list"));
    $("select-all")?.addEventListener("change", ({ target }) => {
      this.selected = new Set(target.checked ? this.order : []);
      this.showSelection();
    });
  },

  refind() {
    $("list").scrollTop = 0;
    // A selection is of what can be seen, so that no edit reaches an episode that a search has hidden.
    this.update();
    const listed = this.selected.size ? new Set(this.order) : null;
    this.selected = new Set([...this.selected].filter((position) => listed.has(position)));
    this.showSelection();
  },

  takeStated({ lengths, tasks, texts }) {
    this.lengths = lengths;
    this.tasks = tasks.map((text) => texts[text]);
  },

  takeChecked(rows, flags) {
    for (const [position, length, task, idle, jerk] of rows) {
      this.lengths[position] ??= length;
      this.tasks[position] ||= task;
      [this.idle[position], this.jerk[position]] = [idle, jerk];
      this.known?.add(position);
    }
    for (const [position, code] of flags) {
      this.flags.set(position, [...(this.flags.get(position) ?? []), code]);
      this.known?.add(position);
      if (!this.filters.has(about.codes[code][1])) {
        this.filters.set(about.codes[code][1], (p) => this.flags.get(p)?.includes(code));
        $("filter").append(h("option", {}, about.codes[code][1]));
      }
    }
  },

  taskOf(position) {
    return edits.of(position).instruction ?? this.tasks[position] ?? "";
  },

  update() {
    const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
    const [filter, score] = [this.filters.get($("filter").value), this.sorts[$("sort").value]];
    let order = this.known ? [...this.known].sort((a, b) => a - b) : range(total);
    if (filter) order = order.filter(filter);
    if (words.length) {
      order = order.filter((position) => {
        const [task, { split, index }] = [this.taskOf(position).toLowerCase(), placeOf(position)];
        return words.every((word) => task.includes(word) || word === String(index) || word === split.toLowerCase());
      });
    }
    if (score) {
      const scores = new Float64Array(total);
      for (const position of order) scores[position] = score(position) ?? -1e300;
      order.sort((a, b) => scores[b] - scores[a]);
    }
    this.order = order;
    $("rows").style.height = `${Math.min(TALLEST_LIST, order.length * ROW_HEIGHT)}px`;
    this.draw();
    this.showCount();
  },

  showCount() {
    const listed = this.order.length === total ? counted(total, about.noun) : `${grouped(this.order.length)} of ${counted(total, about.noun)}`;
    fill($("listed"), this.selected.size ? `${grouped(this.selected.size)} selected of ${listed}` : listed);
  },

  /** How many pixels of rows one pixel of scrolling passes. */
  speed() {
    const [height, seen] = [this.order.length * ROW_HEIGHT, $("list").clientHeight];
    return height > TALLEST_LIST ? (height - seen) / (TALLEST_LIST - seen) : 1;
  },

  draw() {
    const { scrollTop, clientHeight } = $("list");
    const passed = scrollTop * this.speed();
    const first = Math.max(0, Math.floor(passed / ROW_HEIGHT) - 2);
    const seen = this.order.slice(first, first + Math.ceil(clientHeight / ROW_HEIGHT) + 5);
    for (const [position, { node }] of this.nodes) {
      if (!seen.includes(position)) node.remove(), this.nodes.delete(position);
    }
    seen.forEach((position, offset) => {
      // A row stays the same element while it says the same, so that an update does not swallow a click on it.
      const says = JSON.stringify([this.lengths[position], this.taskOf(position), this.idle[position], this.flags.get(position), edits.of(position)]);
      if (this.nodes.get(position)?.says !== says) {
        this.nodes.get(position)?.node.remove();
        this.nodes.set(position, { says, node: $("rows").appendChild(this.row(position)) });
      }
      const { node } = this.nodes.get(position);
      node.style.top = `${(first + offset) * ROW_HEIGHT - passed + scrollTop}px`;
      node.classList.toggle("chosen", position === player.position);
      if (!snapshot) node.firstChild.checked = this.selected.has(position);
    });
    this.loadThumbnails();
  },

  row(position) {
    const [codes, decided] = [this.flags.get(position) ?? [], edits.of(position)];
    const [length, idle, jerk] = [this.lengths[position], this.idle[position], this.jerk[position]];
    const facts = [length > 1 && counted(length, "frame"), idle != null && `${Math.round(idle * 100)}% idle`, jerk != null && `jerk ${jerk.toFixed(2)}`];
    const tone = codes.some((code) => about.codes[code][0] === "error") ? "error" : "warning";
    const titles = codes.map((code) => about.codes[code][1]).join(", ");
    const url = this.thumbnails.get(position);
    return h(`div.row.${decided.drop ? "dropped" : ""}`, { "data-position": position },
      !snapshot && h("input", { type: "checkbox", "aria-label": `Select ${labelOf(position)}`, onclick: (event) => this.select(position, event) }),
      h("a", { href: addressOf(position) },
        about.hasCameras && h("span.thumbnail", {}, url && h("img", { src: url, alt: "" })),
        h("span.lines", {},
          h("span.top", {}, h("b", {}, labelOf(position)), codes.length > 0 && h(`span.badge.${tone}`, { title: titles }, codes.length > 1 ? `${codes.length} findings` : titles), badgesOf(decided)),
          h("span", {}, this.taskOf(position)),
          h("small", {}, facts.filter(Boolean).join(" · ")),
        ),
      ),
    );
  },

  /** Two at a time, and only for rows in sight, so that the player's requests never wait behind them. */
  async loadThumbnails() {
    const position = [...this.nodes.keys()].find((own) => !this.thumbnails.has(own));
    if (!about.hasCameras || position === undefined || this.loading >= 2) return;
    this.thumbnails.set(position, null);
    this.loading++;
    this.loadThumbnails();
    const url = await source.thumbnail(position).catch(() => null);
    this.thumbnails.set(position, url);
    if (url) this.nodes.get(position)?.node.querySelector(".thumbnail").replaceChildren(h("img", { src: url, alt: "" }));
    for (const [old, oldUrl] of this.thumbnails) {
      if (this.thumbnails.size <= 1000) break;
      if (oldUrl) URL.revokeObjectURL(oldUrl);
      this.thumbnails.delete(old);
    }
    this.loading--;
    this.loadThumbnails();
  },

  select(position, { shiftKey, target }) {
    const ends = [this.order.indexOf(this.anchor), this.order.indexOf(position)].sort((a, b) => a - b);
    for (const each of shiftKey && ends[0] >= 0 ? this.order.slice(ends[0], ends[1] + 1) : [position]) {
      if (target.checked) this.selected.add(each);
      else this.selected.delete(each);
    }
    this.anchor = position;
    this.showSelection();
  },

  showSelection() {
    this.showCount();
    this.draw();
    if (snapshot) return;
    const [chosen, count] = [() => [...this.selected], this.selected.size];
    Object.assign($("select-all"), { checked: count > 0, indeterminate: count > 0 && count < this.order.length });
    if (count && $("batch").hidden) {
      const field = (label, type, name, read) =>
        h("input", { type, placeholder: label, "aria-label": `${label} of the selection`, min: 0, onchange: ({ target }) => edits.set(chosen(), { [name]: target.value === "" ? null : read(target.value) }) });
      fill($("batch"), edits.tools(chosen), field("Instruction", "text", "instruction", String), field("First frame", "number", "first", Number), field("Last frame", "number", "last", Number));
    }
    $("batch").hidden = !count;
  },

  /** The episode so many rows from the open one. If an edit has just taken that out of the list, from where it was. */
  neighbour(step) {
    const at = this.order.indexOf(player.position);
    const from = at >= 0 ? at : (this.lastAt ?? 0) - (step > 0 ? 1 : 0);
    return this.order[from + step];
  },

  reveal(position) {
    const at = (this.lastAt = Math.max(0, this.order.indexOf(position)));
    const { scrollTop, clientHeight } = $("list");
    const top = at * ROW_HEIGHT;
    if (this.order[at] === position) $("list").scrollTop = clamp(scrollTop * this.speed(), top + ROW_HEIGHT - clientHeight, top) / this.speed();
    this.draw();
  },
};
