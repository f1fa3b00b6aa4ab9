// SearchList, in moving.py: a search box above a list whose entries move other controls.
import { html, number } from "./dom.js";

export function searchList(box, { label, placeholder }, set, { move, hasPython }) {
  let entries = [], shownQuery, shownEntries;
  const input = html(box, "input", { type: "search", placeholder, spellcheck: "false" });
  const list = html(box, "select", { size: 6, "aria-label": `${label}: found` });
  const status = html(box, "span", { class: "status" });
  input.oninput = () => set((shownQuery = input.value));
  list.onchange = () => move(entries[list.selectedIndex][1]);

  return (control, query, state) => {
    if (query !== shownQuery) input.value = shownQuery = query;
    entries = hasPython ? control.entries : matching(control.entries, query);
    if (shownEntries !== (shownEntries = JSON.stringify(entries))) list.replaceChildren(...entries.map(([text]) => new Option(text)));
    status.textContent = hasPython ? control.status : `${number(entries.length)} listed. ${control.status}`;

    // Mark the entry that describes the figure as it stands, wherever that was chosen.
    const applies = (entry) => entry && Object.entries(entry[1]).every(([name, value]) => state[name] === value);
    if (!applies(entries[list.selectedIndex])) list.selectedIndex = entries.findLastIndex(applies);
  };
}

function matching(entries, query) {
  const words = query.toLowerCase().split(/\s+/);
  return entries.filter(([text]) => words.every((word) => text.toLowerCase().includes(word)));
}
