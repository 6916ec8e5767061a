// One episode. The number, the pictures and the plots change together, once every picture of a frame is ready.
const AHEAD = 16;
const BATCH = 8;
const KEPT_PICTURES = 48;
const MOST_LAG_SECONDS = 0.25;
const SCREEN_RATE = 60;
const SPEEDS = [0.25, 0.5, 1, 2, 4];
const PLAY = "M5 3l8 5-8 5z";
const PAUSE = "M4 3h3v10H4zM9 3h3v10H9z";

/** One camera's pictures, asked for in order, since a video decodes fastest so. */
class Reel {
  constructor(position, camera, length) {
    Object.assign(this, { position, camera, length, pictures: new Map(), last: Promise.resolve() });
  }

  load(start, count) {
    const loaded = this.last.then(() => source.pictures(this.position, this.camera, start, count));
    this.last = loaded.catch(() => {});
    for (let offset = 0; offset < count; offset++) {
      const picture = loaded.then((all) => this.element(all[offset]));
      this.pictures.set(start + offset, picture);
      picture.catch(() => this.pictures.delete(start + offset));
    }
    for (const frame of this.pictures.keys()) {
      if (this.pictures.size <= KEPT_PICTURES) break;
      this.pictures.delete(frame);
    }
  }

  /** A bitmap is ready in half the time of an image element. */
  async element({ jpeg, why }) {
    if (!jpeg) return h("p", {}, prose(why));
    const bitmap = await createImageBitmap(asBlob(jpeg));
    const canvas = h("canvas", { width: bitmap.width, height: bitmap.height });
    canvas.getContext("bitmaprenderer").transferFromImageBitmap(bitmap);
    return canvas;
  }

  at(frame) {
    if (!this.pictures.has(frame)) this.load(frame, 1);
    return this.pictures.get(frame);
  }

  readAhead(frame) {
    const start = range(AHEAD).map((offset) => frame + offset).find((own) => own < this.length && !this.pictures.has(own));
    if (start !== undefined) this.load(start, Math.min(BATCH, this.length - start));
  }
}

const player = {
  position: null,
  episode: null,
  frame: 0,
  wanted: 0,
  speed: 1,
  playing: null,

  async open(position, frame) {
    if (position === this.position && this.episode) return frame == null || this.seek(frame);
    this.pause();
    this.plots?.observer.disconnect();
    Object.assign(this, { position, episode: null });
    list.reveal(position);
    $("player").classList.add("waiting");
    let episode;
    try {
      episode = source.has(position) ? await source.episode(position) : { absent: "It is not in this report. `refold view` shows every episode." };
    } catch (error) {
      episode = { absent: error.message };
    }
    if (position !== this.position) return;
    $("player").classList.remove("waiting");
    if (episode.absent) return fill($("player"), this.heading(), h("p.notice.info", {}, prose(episode.absent)));
    this.episode = episode;
    // A report has the pictures of only some frames, and stops at no other.
    this.stops = episode.pictures ? Object.keys(episode.pictures).map(Number) : episode.sampled;
    this.reels = episode.cameras.map((_, camera) => new Reel(position, camera, episode.length));
    this.build();
    this.showEdits();
    this.showMarks();
    if (episode.length) await this.seek(frame ?? 0);
  },

  reopen() {
    const { position, frame } = this;
    this.episode = null;
    if (position !== null) this.open(position, frame);
  },

  heading() {
    const go = (step) => () => this.next(step);
    return h("div.heading", {},
      h("a.back", { href: "#view=episodes" }, "‹ All"),
      h("h2", {}, labelOf(this.position)),
      h("span.pair", {}, button("Previous", go(-1), { title: "Previous episode (↑)" }), button("Next", go(1), { title: "Next episode (↓)" })),
      (this.tools = h("span.tools")),
    );
  },

  next(step) {
    const position = list.neighbour(step);
    if (position !== undefined) location.hash = addressOf(position);
  },

  build() {
    const { length, cameras, texts, values, omitted, problems, clipped, kept } = this.episode;
    const scrub = (node) => this.scrubOn(node);
    this.plots = new Plots(this.episode, scrub);
    this.screens = cameras.map(({ size }) => h("div.screen", { style: size && `aspect-ratio: ${size[1]} / ${size[0]}` }));
    this.texts = texts.map((text) => ({ ...text, starts: text.runs.map(([start]) => start), node: h("span") }));
    this.task = this.texts.find(({ isInstruction }) => isInstruction);
    const reword = ({ target }) => edits.set([this.position], { instruction: target.value.trim() && target.value !== this.recordedTask() ? target.value : null });
    this.instruction = snapshot ? h("p.instruction") : h("input.instruction", { type: "text", "aria-label": "Instruction", placeholder: "No instruction. Type one.", onchange: reword, onfocus: () => this.pause() });
    const isAfter = cameras.some((camera) => camera.isAfter);
    const caption = ({ key, size, isAfter: own }) => [isAfter && h("b", {}, own ? "after" : "before"), h("code", {}, key), size && h("span", {}, size.join("×"))];
    const others = this.texts.filter((text) => text !== this.task).map(({ key, node }) => [key, node]);
    const table = (rows) => h("dl.card.values", {}, rows.map(([key, value]) => [h("dt", {}, h("code", {}, key)), h("dd", {}, value)]));
    fill($("player"),
      this.heading(),
      problems.map((problem) => h("p.notice.error", {}, prose(problem))),
      kept?.length === 0 && h("p.notice.warning", {}, "The recipe drops this episode."),
      length > 0 && this.instruction,
      h("div.cameras", {}, cameras.map((camera, number) => h("figure", {}, this.screens[number], h("figcaption", {}, caption(camera))))),
      length > 1 && this.transport(),
      (this.markList = h("div.card.list", { hidden: true })),
      clipped.map((cut) => this.clipping(cut)),
      others.length > 0 && table(others),
      this.plots.node,
      values.length > 0 && table(values),
      omitted.length > 0 && h("p.about.more", {}, `Not shown, since they vary in shape or are too wide to plot: ${omitted.join(", ")}.`),
      h("p.about.more.shortcuts", {}, "Space plays · ← → step, with Shift by ten · ↑ ↓ change the episode", !snapshot && " · D drops · K keeps · S success · F failure · [ ] set the first and last frame · Ctrl-Z undoes"),
    );
    $("player").scrollTop = 0;
  },

  transport() {
    const last = this.episode.length - 1;
    this.slider = h("input", { type: "range", min: 0, max: last, value: 0, "aria-label": "Frame", oninput: ({ target }) => this.jump(Number(target.value)) });
    this.playButton = h("button.play", { type: "button", "aria-label": "Play", onclick: () => this.toggle() }, icon(PLAY));
    const kept = this.episode.kept?.length < 500 ? this.episode.kept : [[0, last]];
    const gaps = range(kept.length + 1).map((gap) => [(kept[gap - 1]?.[1] ?? 0) / last, (kept[gap]?.[0] ?? last) / last]);
    const left = gaps.map(([from, to]) => to > from && h("i.gap", { title: "The recipe leaves these frames out", style: `left: ${100 * from}%; width: ${100 * (to - from)}%` }));
    return h("div.transport", {},
      this.playButton,
      h("span.pair", {}, button("‹", () => this.step(-1), { "aria-label": "Previous frame" }), button("›", () => this.step(1), { "aria-label": "Next frame" })),
      h("div.timeline", {}, h("div.track", {}, left, h("i.outside"), (this.markTrack = h("span"))), this.slider),
      (this.counter = h("output", { "aria-live": "off" })),
      h("select", { "aria-label": "Speed", oninput: ({ target }) => (this.speed = Number(target.value)) }, SPEEDS.map((speed) => h("option", { value: speed, selected: speed === this.speed }, `${speed}×`))),
      !snapshot && (this.cutTools = h("span.pair")),
    );
  },

  clipping({ key, step, names, frames, most, unit, isInSourceUnits }) {
    const units = isInSourceUnits ? unit || "the recording's units" : "the units that this step gets";
    const rows = names.map((name, dim) => frames[dim] > 0 && h("li", {}, h("b", {}, name || "value"), ` in ${counted(frames[dim], "frame")}, by up to ${number(most[dim])}`));
    const count = rows.filter(Boolean).length;
    const summary = prose(`${step} clips ${counted(count, "dimension")} of \`${key}\`, in ${units}`);
    return h("details.notice.warning.clipping", { open: count <= 6 }, h("summary", {}, summary), h("ul", {}, rows));
  },

  scrubOn(node) {
    const follow = ({ buttons, clientX }) => {
      const { left, width } = node.getBoundingClientRect();
      if (buttons & 1) this.jump(Math.round(((clientX - left) / width) * (this.episode.length - 1)));
    };
    node.addEventListener("pointerdown", (event) => (node.setPointerCapture(event.pointerId), follow(event)));
    node.addEventListener("pointermove", (event) => node.hasPointerCapture(event.pointerId) && follow(event));
  },

  async showMarks() {
    const { position, episode } = this;
    const marks = episode ? await source.marks(position).catch(() => []) : [];
    if (!episode || episode !== this.episode) return;
    this.markList.hidden = !marks.length;
    fill(this.markList, marks.map((mark) => findings.item(mark, true)));
    const pins = marks.filter(({ frame }) => frame != null).map(({ frame, severity, title }) =>
      h(`a.mark.${severity}`, { href: addressOf(position, frame), title: `${title}, frame ${frame}`, style: `left: ${(100 * frame) / (episode.length - 1)}%` }),
    );
    if (episode.length > 1) fill(this.markTrack, pins);
  },

  showEdits() {
    if (snapshot || this.position === null || !this.tools) return;
    const [decided, here] = [edits.of(this.position), () => [this.position]];
    fill(this.tools, edits.tools(here, decided), button("Undo", () => edits.undo(), { disabled: !edits.undos.length, title: "Undo (Ctrl-Z)" }));
    if (!this.episode) return;
    const { length } = this.episode;
    const end = (name, label, key) =>
      button(decided[name] == null ? label : `${label}: ${decided[name]}`, () => this.cut(name), { "aria-pressed": decided[name] != null, title: `Make this the ${name} frame, or take that back (${key})` });
    if (length > 1) fill(this.cutTools, end("first", "First", "["), end("last", "Last", "]"));
    $("player").style.setProperty("--first", `${(100 * (decided.first ?? 0)) / Math.max(1, length - 1)}%`);
    $("player").style.setProperty("--last", `${decided.last == null ? 100 : (100 * decided.last) / Math.max(1, length - 1)}%`);
    $("player").classList.toggle("dropped", Boolean(decided.drop));
    this.showTexts();
  },

  cut(name) {
    if (!this.episode) return; // It is still on its way, so `wanted` is a frame of the one before.
    edits.set([this.position], { [name]: edits.of(this.position)[name] === this.wanted ? null : this.wanted });
  },

  recordedTask() {
    return this.task ? this.task.runs[latest(this.task.starts, this.frame)][1] : "";
  },

  showTexts() {
    for (const { runs, starts, node } of this.texts) node.textContent = runs[latest(starts, this.frame)][1];
    const task = edits.of(this.position).instruction ?? this.recordedTask();
    if (snapshot) this.instruction.textContent = task;
    else if (document.activeElement !== this.instruction && this.instruction.value !== task) this.instruction.value = task;
  },

  /** While one frame is on its way, only the last of those that are asked for meanwhile follows it. */
  async seek(frame) {
    const { episode, stops } = this;
    if (!episode?.length) return;
    frame = clamp(Math.round(frame) || 0, 0, episode.length - 1);
    this.wanted = stops ? stops[latest(stops, frame)] : frame;
    if (this.seeking === episode) return;
    this.seeking = episode;
    try {
      do {
        frame = this.wanted;
        const pictures = await Promise.all(this.reels.map((reel) => reel.at(frame)));
        if (episode !== this.episode) return;
        this.commit(frame, pictures);
      } while (frame !== this.wanted);
    } catch (error) {
      this.pause();
      if (!error.isPassing) setAlert("frame", error.message, button("Dismiss", () => setAlert("frame")));
    } finally {
      if (this.seeking === episode) this.seeking = null;
    }
  },

  commit(frame, pictures) {
    const { length } = this.episode;
    this.frame = frame;
    $("player").dataset.frame = frame;
    pictures.forEach((picture, camera) => this.screens[camera].replaceChildren(picture));
    if (length > 1) {
      this.slider.value = this.wanted;
      fill(this.counter, h("b", {}, `frame ${frame}`), ` of ${grouped(length)}`, about.fps && ` · ${(frame / about.fps).toFixed(2)} s`);
    }
    this.showTexts();
    this.plots.show(frame);
    // Safari lets a page change its address only so often.
    clearTimeout(this.addressing);
    this.addressing = setTimeout(() => this.showAddress(), this.playing ? 400 : 120);
  },

  showAddress() {
    if (this.episode && !$("episodes").hidden && document.body.classList.contains("opened")) history.replaceState(null, "", addressOf(this.position, this.frame));
  },

  jump(frame) {
    this.pause();
    this.seek(frame);
  },

  step(count) {
    const { stops, wanted } = this;
    this.jump(stops ? stops[clamp(latest(stops, wanted) + count, 0, stops.length - 1)] : wanted + count);
  },

  toggle() {
    if (this.playing) this.pause();
    else if (this.episode?.length > 1) this.play();
  },

  pause() {
    if (!this.playing) return;
    this.playing = null;
    fill(this.playButton, icon(PLAY)).setAttribute("aria-label", "Play");
  },

  async play() {
    const [turn, last] = [(this.playing = {}), this.episode.length - 1];
    fill(this.playButton, icon(PAUSE)).setAttribute("aria-label", "Pause");
    let frame = this.wanted >= last ? 0 : this.wanted;
    let [due, before] = [frame, performance.now()];
    while (this.playing === turn) {
      if (!this.stops) for (const reel of this.reels) reel.readAhead(frame);
      if (frame !== this.frame) await this.seek(frame);
      if (frame >= last) return this.playing === turn && this.pause();
      const now = await new Promise(requestAnimationFrame);
      // It skips only the frames that a screen is too slow for. After late pictures it catches up, but not by much.
      const rate = (about.fps ?? 10) * this.speed;
      due = Math.min(last, frame + 1 + rate * MOST_LAG_SECONDS, due + (Math.max(0, now - before) / 1000) * rate);
      frame = Math.min(Math.floor(due), frame + Math.ceil(rate / SCREEN_RATE));
      before = now;
    }
  },
};
