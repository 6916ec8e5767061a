// What has been decided. The server's file is the record, and a change waits here until it is saved.
const edits = {
  decided: new Map(),
  lines: [],
  steps: [],
  revision: null,
  mayWrite: false,
  undos: [],
  waiting: [],
  isSaving: false,
  storageKey: `waiting ${about.subject}`,

  of(position) {
    return this.decided.get(position) ?? {};
  },

  take({ revision, edits: lines, steps, mayWrite }) {
    Object.assign(this, { revision, lines, steps, mayWrite, decided: new Map() });
    for (const { split, episodes, ...decisions } of lines) {
      for (const entry of episodes) {
        const [first, last = first] = String(entry).split("..").map(Number);
        for (let index = first; index <= last; index++) {
          const position = positionOf(split, index);
          if (position !== null) this.decided.set(position, { ...this.of(position), ...decisions });
        }
      }
    }
    this.show();
    list.update();
    player.showEdits();
    findings.show();
  },

  async load() {
    try {
      this.take(await askJson("/edits"));
      setAlert("file");
    } catch (error) {
      if (!error.isPassing) setAlert("file", error.message);
    }
  },

  /** `decisions` are such as `{drop: true}`. Null takes one back. */
  set(positions, decisions) {
    const bySplit = new Map();
    for (const { split, index } of positions.map(placeOf)) {
      if (!bySplit.has(split)) bySplit.set(split, []);
      bySplit.get(split).push(index);
    }
    this.change([...bySplit].map(([split, episodes]) => ({ split, episodes, set: decisions })));
  },

  change(changes, isUndo = false) {
    const entry = { changes, isUndo };
    this.waiting.push(entry);
    remember("sessionStorage", this.storageKey, this.waiting);
    return this.save().then(() => entry.isSaved);
  },

  async undo() {
    await this.save();
    if (this.waiting.length && !this.isSaving) this.waiting.pop();
    else if (this.undos.length) await this.change(this.undos.pop(), true);
    await this.save();
  },

  async save() {
    if (this.isSaving) return;
    this.isSaving = true;
    let failure;
    while (this.waiting.length && !failure) {
      const [{ changes, isUndo }] = this.waiting;
      try {
        const state = await askJson("/edits", changes);
        if (!isUndo && state.undo.length) this.undos.push(state.undo);
        this.waiting.shift().isSaved = true;
        this.take(state);
        setAlert("refused");
      } catch (error) {
        if (error.isPassing) failure = error;
        else {
          this.waiting.shift();
          setAlert("refused", `That edit was not made. ${error.message}`, button("Dismiss", () => setAlert("refused")));
          player.showEdits();
        }
      }
    }
    remember("sessionStorage", this.storageKey, this.waiting);
    const unsaved = `${counted(this.waiting.length, "edit")} could not be saved, and will be tried again.`;
    setAlert("unsaved", failure && `${unsaved} ${failure.message}`);
    this.isSaving = false;
  },

  /** The buttons that work on one episode and on a selection alike. */
  tools(positions, current = {}) {
    const toggle = (label, name, value, tone, key) =>
      button(label, () => this.set(positions(), { [name]: current[name] === value ? null : value }), {
        "aria-pressed": current[name] === value,
        "data-tone": tone,
        title: `${label} (${key})`,
      });
    return [
      h("span.pair", {}, button("Keep", () => this.set(positions(), { drop: null }), { title: "Keep (K)" }), toggle("Drop", "drop", true, "error", "D")),
      h("span.pair", {}, toggle("Success", "success", true, "fine", "S"), toggle("Failure", "success", false, "warning", "F")),
    ];
  },

  emptiedSplits() {
    const left = new Map();
    for (const [split, start, stop] of about.spans) left.set(split, (left.get(split) ?? 0) + stop - start);
    for (const [position, { drop }] of this.decided) {
      if (drop) left.set(placeOf(position).split, left.get(placeOf(position).split) - 1);
    }
    return [...left.keys()].filter((split) => !left.get(split));
  },

  show() {
    const count = this.decided.size + this.steps.length;
    fill($("tab-edits").lastElementChild, count ? grouped(count) : "");
    const command = (about, line) =>
      h("div.command", {}, h("p.about", {}, about), h("code", {}, line), button("Copy", () => navigator.clipboard?.writeText(line)));
    const decisions = this.lines.slice(0, 500).map(({ split, episodes, ...decided }) => {
      const first = positionOf(split, parseInt(episodes[0], 10));
      const which = `${split} ${episodes.slice(0, 30).join(", ")}${episodes.length > 30 ? ", …" : ""}`;
      return h("li", {}, h("a", { href: first === null ? null : addressOf(first) }, which), h("span", {}, badgesOf(decided, true)));
    });
    const steps = this.steps.map(({ section, line }) =>
      h("li", {}, h("code", {}, line), button("Remove", () => this.change([{ remove: line, section }]))),
    );
    const emptied = this.emptiedSplits();
    fill(
      $("edits"),
      h("section", {}, h("h2", {}, "Apply your edits"),
        h("p.about", {}, "They are saved at once in ", h("code", {}, about.editsFile), ", which is an ordinary recipe. The source is never written to."),
        emptied.length > 0 && h("p.notice.warning", {}, `These edits leave the split ${emptied.join(", ")} empty.`),
        h("div.card", {}, command("Write an edited copy:", about.commands.run), about.commands.link && command("Or train on the edited data with no copy:", about.commands.link)),
      ),
      h("section", {}, h("div.heading", {}, h("h2", {}, "What you decided"), button("Undo", () => this.undo(), { disabled: !this.undos.length })),
        h("ul.card.list.decisions", {}, decisions, steps, !count && h("li.about", {}, "Nothing yet. Open an episode, or select some in the list.")),
        this.lines.length > 500 && h("p.about.more", {}, `The file has ${counted(this.lines.length - 500, "more line")}.`),
      ),
    );
  },
};

function badgesOf({ drop, success, first, last, instruction }, inFull = false) {
  const isCut = first != null || last != null;
  return [
    drop && h("span.badge.error", {}, "dropped"),
    success != null && h(`span.badge.${success ? "fine" : "warning"}`, {}, success ? "success" : "failure"),
    isCut && h("span.badge.info", {}, inFull ? `frames ${first ?? 0} to ${last ?? "the end"}` : "cut"),
    instruction != null && (inFull ? h("q", {}, instruction) : h("span.badge.info", {}, "reworded")),
  ];
}

addEventListener("beforeunload", (event) => edits.waiting.length && event.preventDefault());
