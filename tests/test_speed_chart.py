from scripts.draw_speed import CHART, current_chart


def test_the_chart_shows_the_figures_of_the_benchmarks_page():
    assert CHART.read_text(encoding="utf-8") == current_chart(), "run `make docs`"
