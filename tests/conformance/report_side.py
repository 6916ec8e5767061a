"""Use a report in Chromium as a reader would, and print what happened as JSON."""

import json
import sys
from pathlib import Path

from scripts.browser import new_page

STATE = """player => ({
    label: player.querySelector("output").value,
    pictures: [...player.querySelectorAll("img")].filter(i => i.offsetWidth && i.naturalWidth).map(i => i.src),
    cursors: [...player.querySelectorAll(".cursor")].map(line => line.offsetLeft / line.parentNode.offsetWidth),
    values: [...player.querySelectorAll(".legend b")].map(value => Number(value.textContent)),
})"""


def main(file):
    seen = {"complaints": [], "requests": [], "overflow": {}, "backgrounds": {}}
    with new_page(viewport={"width": 1200, "height": 900}) as page:
        page.on("console", lambda message: seen["complaints"].append(message.text))
        page.on("pageerror", lambda error: seen["complaints"].append(str(error)))
        page.on("dialog", lambda dialog: (seen["complaints"].append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: seen["requests"].append(request.url))
        page.goto(Path(file).as_uri())
        player = page.locator(".player:visible")
        slider = player.get_by_role("slider")

        def note(name):
            player.evaluate("player => Promise.all([...player.querySelectorAll('img')].map(img => img.decode()))")
            seen[name] = player.evaluate(STATE)

        note("start")
        slider.scroll_into_view_if_needed()
        box = slider.bounding_box()
        page.mouse.move(box["x"] + 6, box["y"] + box["height"] / 2)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=4)
        page.mouse.up()
        note("dragged")
        for key in ("ArrowRight", "End", "Home"):
            page.keyboard.press(key)
            note(key)
        plot = player.locator(".plot").first
        plot.click(position={"x": plot.bounding_box()["width"] / 4, "y": 20})
        note("plot clicked")
        page.locator(".tabs button").last.click()
        note("other episode")
        player.get_by_role("button", name="Play").click()
        player.locator("output", has_not_text="frame 0").wait_for()
        seen["texts"] = {part.get_attribute("id"): part.inner_text() for part in page.locator("section").all()}
        seen["scripts"] = page.locator("script").count()
        for scheme, width in (("light", 1200), ("dark", 360)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            seen["overflow"][width] = page.evaluate("document.documentElement.scrollWidth") - width
            seen["backgrounds"][scheme] = page.evaluate("getComputedStyle(document.body).backgroundColor")
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1])
