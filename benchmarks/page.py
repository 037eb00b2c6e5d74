"""How the chat page keeps up with a large store, in headless Chromium: opening, searching and streaming.

    python benchmarks/page.py

The browser holds 500 conversations, of which one has 200 turns and the others 10. Each reply is 1 KB of Markdown with
a list, a formula and code. The server is real, and its tiny model is steered through a text at a fixed pace. The page
sends the whole history, but the template reads only its last message, so that the model takes little of the processor.
Times are the page's own, up to the frame that shows the result. Each is the median of the runs.
"""

import argparse
import statistics
import tempfile
import time

from support.browser import Page, chromium
from support.scripted import scripted_server

N_CHATS, N_TURNS, N_TURNS_OF_OTHERS = 500, 200, 10
TOKENS_PER_SECOND = 300  # of the tiny vocabulary: about 400 characters, as from a real model at 100 tokens a second
PROSE = "The **first step** is to write down what is known, and then to look for what follows from it. "
REPLY = (
    f"{PROSE * 4}\n\n"
    + "".join(f"{number}. {PROSE}\n" for number in (1, 2, 3))
    + "\n\\[ x = \\frac{-b \\pm \\sqrt{b^2 - 4ac}}{2a} \\]\n\n```python\n"
    + "total = sum(value * weight for value, weight in pairs)\n" * 5
    + "```\n\n"
)

FILL = """
const [sizes, reply] = arguments, {addConversation} = await import("./storage/library.js");
for (const [chat, nTurns] of sizes.entries()) {
  const turn = (_, at) => [
    {role: "user", content: `Question ${at} of chat ${chat}`}, {role: "assistant", content: reply},
  ];
  await addConversation(`1-${chat}`, "", Array.from({length: nTurns}, turn).flat());
}"""
# In every document from its start. `shown` resolves to the time after the first frame that meets a condition.
PROBES = """
window.frame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
window.shown = async (condition) => {
  do await frame(); while (!condition());
  return performance.now();
};
window.count = (selector) => document.querySelectorAll(selector).length;
window.hasChat = (nTurns) => count("article") === 2 * nTurns && count("article:last-child math") > 0;
window.opened = shown(() => hasChat(N_TURNS) && count(".row") === N_CHATS);"""
SWITCH = """
const [chat, nTurns] = arguments, start = performance.now();
location.hash = `1-${chat}`;
return await shown(() => hasChat(nTurns)) - start;"""
SEARCH = """
const start = performance.now(), box = document.querySelector("#search");
box.value = "question 150 of";
box.dispatchEvent(new Event("input"));
return await shown(() => count(".row") === 1) - start;"""
STREAM = """
document.querySelector("#text").value = "Go on";
const times = [performance.now()];
document.querySelector("#send").click();
await shown(() => times.push(performance.now()) && document.querySelector("#stop").hidden);
return times.slice(1).map((time, at) => time - times[at]);"""


def paced(http):
    """Return a `holds` for the server that keeps its reply to the pace."""
    start = time.perf_counter()

    def holds():
        slot = http.engine.status().slots[0]
        return slot.is_processing and slot.n_decoded > TOKENS_PER_SECOND * (time.perf_counter() - start)

    return holds


def busy_ms(page: Page) -> float:
    metrics = page.devtools("Performance.getMetrics")["metrics"]
    return next(1000 * metric["value"] for metric in metrics if metric["name"] == "ThreadTime")


def one_run(page: Page, http, n_turns: int) -> dict[str, float]:
    probes = page.devtools(
        "Page.addScriptToEvaluateOnNewDocument", source=f"const N_TURNS = {n_turns}, N_CHATS = {N_CHATS}; {PROBES}"
    )
    page.browser.get("about:blank")
    page.browser.get(f"{http.base_url}#1-0")
    times = {"load the page at the long chat": page.outcome("return opened")}
    page.devtools("Page.removeScriptToEvaluateOnNewDocument", **probes)
    times["open a short chat"] = page.outcome(SWITCH, 1, N_TURNS_OF_OTHERS)
    times["return to the long chat"] = page.outcome(SWITCH, 0, n_turns)
    http.script, http.holds, before = REPLY * 3, paced(http), busy_ms(page)
    first, *frames = page.outcome(STREAM)
    busy = busy_ms(page) - before
    assert page.run("return count('article:last-child math')") == 3, page.texts("#problem")
    times["show the message that was sent"] = first
    times["between frames while streaming, median"] = statistics.median(frames)
    times["between frames while streaming, 99th percentile"] = sorted(frames)[int(0.99 * len(frames))]
    times["between frames while streaming, longest"] = max(frames)
    times["processor time of the page's thread for each second of streaming"] = 1000 * busy / sum(frames)
    times["search all messages, the first time"] = page.outcome(SEARCH)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    n_runs = parser.parse_args().runs
    with (
        tempfile.TemporaryDirectory() as profile,
        chromium(profile) as browser,
        scripted_server(ctx_size=4096, chat_template="{{ messages[-1].content }}") as http,
    ):
        page = Page(browser)
        page.open(http.base_url)
        page.devtools("Performance.enable")
        page.outcome(FILL, [N_TURNS] + [N_TURNS_OF_OTHERS] * (N_CHATS - 1), REPLY)
        runs = [one_run(page, http, N_TURNS + index) for index in range(n_runs)]  # each adds a turn
        print(f"Chromium {browser.capabilities['browserVersion']}")
    for name in runs[0]:
        print(f"{statistics.median(run[name] for run in runs):6.0f} ms  {name}")


if __name__ == "__main__":
    main()
