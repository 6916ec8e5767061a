"""Use `refold view` in Chromium, and print what was measured as JSON: JOB SOURCE FOLDER ARGUMENT..."""

import json
import statistics
import sys
import time

from scripts.browser import new_page, viewing

SCROLL = """async () => {
    const [node, began] = [document.getElementById("list"), performance.now()];
    for (let step = 0; step < 180; step++) {
        node.scrollTop += 30000;
        await new Promise(requestAnimationFrame);
    }
    return 180000 / (performance.now() - began);
}"""
FIND = """() => [["sort", "Longest"], ["sort", "Jerkiest"], ["search", "task 7"]].map(([id, value]) => {
    const [node, began] = [document.getElementById(id), performance.now()];
    node.value = value;
    node.dispatchEvent(new Event("input"));
    return performance.now() - began;
})"""
PLAY = """async () => {
    const [shown, began] = [new Set(), performance.now()];
    const node = document.getElementById("player");
    new MutationObserver(() => shown.add(node.dataset.frame)).observe(node, { attributeFilter: ["data-frame"] });
    await player.play();
    return { shown: shown.size, rate: (1000 * shown.size) / (performance.now() - began) };
}"""
JUMP = """async (frame) => {
    const began = performance.now();
    await player.seek(frame);
    return performance.now() - began;
}"""
STALLS = """window.stalls = [0];
const note = (list) => stalls.push(...list.getEntries().map((own) => own.duration));
new PerformanceObserver(note).observe({ type: "longtask" })"""


def start(page, began):
    page.locator(".row").first.wait_for(state="attached")
    return time.perf_counter() - began


def many(page, began):
    return {"start": start(page, began), "rate": page.evaluate(SCROLL), "slowest": max(page.evaluate(FIND))}


def play(page, _):
    """While the check still runs."""
    page.locator(".screen canvas").first.wait_for()
    return page.evaluate(PLAY)


def jump(page, _, frames):
    """Until both pictures are decoded and in the page."""
    page.locator(".screen canvas").first.wait_for()
    page.wait_for_function("() => findings.isDone")
    return statistics.median(page.evaluate(JUMP, frame) for frame in json.loads(frames))


def long(page, _):
    page.locator(".plot").first.wait_for()
    page.evaluate(STALLS)
    began = time.perf_counter()
    page.keyboard.press("ArrowDown")
    page.locator("#player:has(h2:text('episode 1')) .plot").first.wait_for()
    seconds = time.perf_counter() - began
    for key in ("End", "Home", *["Shift+ArrowRight"] * 20):
        page.keyboard.press(key)
    return {"seconds": seconds, "stall": max(page.evaluate("stalls"))}


if __name__ == "__main__":
    job, source, folder, *arguments = sys.argv[1:]
    with new_page(viewport={"width": 1400, "height": 900}) as page:
        time.sleep(1)  # The browser is open already, and idle.
        began = time.perf_counter()
        with viewing(source, "--port=0", folder=folder) as viewer:
            page.goto(viewer.address, wait_until="commit")
            print(json.dumps(globals()[job](page, began, *arguments)))
