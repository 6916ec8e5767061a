// What the check has found so far.
const findings = {
  all: [],
  count: 0,
  isDone: Boolean(snapshot),

  take({ findings: all, findingCount }) {
    Object.assign(this, { all, count: findingCount });
    this.show();
  },

  item({ code, severity, title, field, message, position, frame, episodes, fix }, isOfEpisode = false) {
    const place = position != null && [!isOfEpisode && labelOf(position), frame != null && `frame ${frame}`].filter(Boolean).join(", ");
    const showAll = () => {
      [$("filter").value, $("search").value] = [title, ""];
      list.refind();
    };
    return h(`article.finding.${severity}`, {},
      h("span.badge", {}, severity === "info" ? "note" : severity),
      h("div", {}, h("h3", {}, title, field != null && h("code", {}, field)), h("p", {}, prose(message)), fix && this.fix(fix)),
      h("p.place", {},
        place && (source.has(position) ? h("a", { href: addressOf(position, frame) }, place) : h("span", {}, `${place} (not in this report)`)),
        !isOfEpisode && episodes > 1 && list.filters.has(title) && h("a", { href: "#view=episodes", onclick: showAll }, `all ${grouped(episodes)}`),
        h("code", {}, code),
      ),
    );
  },

  fix({ line, where, advice }) {
    const canAccept = !snapshot && line && ["prepare", "transforms"].includes(where);
    return h("p.fix", {},
      h("span", {}, advice[0].toUpperCase() + advice.slice(1)),
      line ? h("code", {}, line.length > 600 ? `${line.slice(0, 600)}…` : line) : h("span", {}, "a long line, which refold check --json gives"),
      canAccept && button("Accept", ({ target }) => edits.change([{ add: line, section: where }]).then((isSaved) => isSaved && target.replaceWith(h("span", {}, "Accepted")))),
    );
  },

  show() {
    const worst = this.all.find(({ severity }) => severity !== "info")?.severity;
    const badge = fill($("tab-findings").lastElementChild, this.count ? grouped(this.count) : "");
    badge.className = worst ?? "";
    // An update that says the same would only take a button from under the pointer.
    const says = JSON.stringify([this.all, this.isDone, edits.revision, list.filters.size]);
    if (says === this.said) return;
    this.said = says;
    const clean = h("article.finding.fine", {}, h("span.badge", {}, "clean"), h("div", {}, h("h3", {}, "Nothing was found"), h("p", {}, "Some faults, such as swapped colours, take an eye. The pictures and plots are below.")));
    fill($("finding-list"),
      this.all.map((finding) => this.item(finding)),
      this.count > this.all.length && h("p.finding.about", {}, `And ${counted(this.count - this.all.length, "more finding")}.`),
      !this.count && (this.isDone ? clean : h("p.waiting-for.about", {}, "Nothing so far.")),
    );
  },
};
