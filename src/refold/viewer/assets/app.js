// The address, the keyboard, and following the check.
function route() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const position = asked.has("episode") ? positionOf(asked.get("split") ?? about.spans[0]?.[0], Number(asked.get("episode"))) : null;
  const usual = snapshot && !asked.has("episode") ? "findings" : "episodes";
  const view = $(`tab-${asked.get("view")}`) ? asked.get("view") : usual;
  for (const name of ["episodes", "findings", "edits"]) {
    $(name).hidden = name !== view;
    $(`tab-${name}`)?.setAttribute("aria-current", name === view);
  }
  setAlert("address", asked.has("episode") && position === null && `This dataset has no episode ${asked.get("episode")} in that split.`);
  // On a phone the list and the episode take turns. Beside the list there is always an episode.
  const isWide = matchMedia("(min-width: 861px)").matches;
  const shown = position ?? (view === "episodes" && isWide ? player.position ?? list.order[0] : null);
  document.body.classList.toggle("opened", shown != null);
  clearTimeout(player.addressing);
  player.pause();
  if (shown != null) player.open(shown, asked.has("frame") ? Number(asked.get("frame")) : null);
  list.draw();
}

function onKey(event) {
  const { key, target, shiftKey, altKey } = event;
  const hasModifier = event.ctrlKey || event.metaKey;
  const isTyping = target.matches("select, input:not([type=range], [type=checkbox])");
  if (isTyping) return key === "Enter" && target.matches("input:not([type=search])") && target.blur();
  if (hasModifier && key === "z" && !snapshot) return event.preventDefault(), edits.undo();
  // Some keyboards need AltGr or Option for a bracket.
  if (((hasModifier || altKey) && !"[]".includes(key)) || $("episodes").hidden || player.position === null) return;
  const decide = (decisions) => () => edits.set(list.selected.size ? [...list.selected] : [player.position], decisions);
  const action = {
    " ": target.matches("button:focus-visible, summary, input[type=checkbox]") ? null : () => player.toggle(),
    ArrowLeft: () => player.step(shiftKey ? -10 : -1),
    ArrowRight: () => player.step(shiftKey ? 10 : 1),
    Home: () => player.jump(0),
    End: () => player.jump(Number.MAX_SAFE_INTEGER),
    ArrowUp: () => player.next(-1),
    ArrowDown: () => player.next(1),
    ...(!snapshot && {
      d: decide({ drop: true }),
      k: decide({ drop: null }),
      s: decide({ success: true }),
      f: decide({ success: false }),
      "[": () => player.cut("first"),
      "]": () => player.cut("last"),
    }),
  }[key.length === 1 ? key.toLowerCase() : key];
  if (!action) return;
  event.preventDefault();
  if (key === " ") target.blur(); // Or a button that was clicked would be pressed again.
  action();
}

async function follow() {
  let [rows, flags, revision, wasFitting] = [0, 0, 0, false];
  for (;;) {
    try {
      const now = await askJson(`/progress/${rows}/${flags}/${revision}`);
      [rows, flags, revision] = [rows + now.rows.length, flags + now.flags.length, now.revision];
      list.takeChecked(now.rows, now.flags);
      if (now.rows.length || now.flags.length) list.update();
      const hasEnded = now.isDone && !findings.isDone;
      findings.isDone ||= now.isDone;
      if (now.findings) findings.take(now);
      if (hasEnded || [...now.flags, ...now.rows].some(([position]) => position === player.position)) player.showMarks();
      if (wasFitting && !now.isFitting) player.reopen();
      wasFitting = now.isFitting;
      const doing = now.isFitting ? "Fitting the recipe…" : `Checking… ${Math.floor((100 * now.checked) / total)}%`;
      fill($("status"), !findings.isDone && doing);
      fill($("extent"), findings.isDone ? `${counted(now.checked, about.noun)} checked.` : doing);
      setAlert("check", now.failure && `The check has stopped. ${now.failure}`);
      if (hasEnded) findings.show();
      if (now.edits !== edits.revision) await edits.load();
      if (edits.waiting.length) await edits.save();
      // The server's template has made this, with all that comes from the dataset escaped.
      if (findings.isDone && !now.failure && !$("findings").hidden && !$("overview").hasChildNodes()) $("overview").innerHTML = (await askJson("/overview")).html;
    } catch (error) {
      if (!error.isPassing) setAlert("check", error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, findings.isDone ? 1000 : 500));
  }
}

async function start() {
  fill($("summary"), [about.format, total > 0 && counted(total, about.noun), about.fps && `${number(about.fps)} fps`].filter(Boolean).join(" · "));
  list.start();
  if (snapshot) {
    list.takeChecked(snapshot.rows, snapshot.flags);
    findings.take(snapshot);
    fill($("extent"), snapshot.extent && prose(`Checked: ${snapshot.extent}. ${snapshot.leftOut}`));
  } else {
    list.takeStated(await askJson("/episodes"));
    edits.waiting = remember("sessionStorage", edits.storageKey) ?? [];
  }
  list.update();
  addEventListener("hashchange", route);
  addEventListener("keydown", onKey);
  route();
  if (!snapshot) follow();
}

start().catch((error) => error.isPassing || setAlert("start", error.message));
