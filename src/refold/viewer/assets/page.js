"use strict";
const players = [...document.querySelectorAll(".player")];

for (const player of players) {
  const all = (selector) => [...player.querySelectorAll(selector)];
  const [slider] = all("input"), [label] = all("output"), [play] = all(".play");
  const stops = JSON.parse(player.dataset.stops), positions = JSON.parse(player.dataset.positions);
  const readouts = all("[data-values]").map((node) => [node, JSON.parse(node.dataset.values)]);
  let timer = 0;

  const show = (stop) => {
    slider.value = stop;
    label.value = `frame ${stops[stop]}`;
    slider.setAttribute("aria-valuetext", label.value);
    player.style.setProperty("--at", `${positions[stop]}%`);
    for (const reel of all(".reel")) [...reel.children].forEach((frame, i) => (frame.hidden = i !== stop));
    for (const [node, values] of readouts) node.textContent = values[stop];
  };
  const setPlaying = (on) => {
    clearInterval(timer);
    timer = on ? setInterval(() => (player.hidden ? setPlaying(false) : show((+slider.value + 1) % stops.length)), 120) : 0;
    play.setAttribute("aria-pressed", on);
  };
  const seek = (stop) => {
    setPlaying(false);
    show(stop);
  };

  slider.addEventListener("input", () => seek(+slider.value));
  play.addEventListener("click", () => setPlaying(!timer));
  for (const plot of all(".plot")) {
    const follow = (event) => {
      if (!event.buttons) return;
      const { left, width } = plot.getBoundingClientRect();
      const gaps = positions.map((position) => Math.abs(position - (100 * (event.clientX - left)) / width));
      seek(gaps.indexOf(Math.min(...gaps)));
    };
    plot.addEventListener("pointerdown", follow);
    plot.addEventListener("pointermove", follow);
  }
  show(0);
}

const tabs = [...document.querySelectorAll(".tabs button")];
for (const chosen of tabs) {
  chosen.addEventListener("click", () =>
    tabs.forEach((tab, i) => {
      tab.setAttribute("aria-pressed", tab === chosen);
      players[i].hidden = tab !== chosen;
    }),
  );
}
