"use strict";
const $ = (id) => document.getElementById(id);
const task = JSON.parse($("task").textContent);
const total = task.pictures.length;
const KEYS = "1234567890abcdefghijklmnopqrstuvwxyz";
const hasKeys = task.labels.length <= KEYS.length;
// A class named by one character, such as a digit, gets that key.
const own = task.labels.map(({name}) => name.toLowerCase()).map((name, place, all) =>
  name.length === 1 && KEYS.includes(name) && all.indexOf(name) === place ? name : null);
const hasDigits = own.some((key) => /\d/.test(key));
const free = [...KEYS].filter((key) => !own.includes(key) && !(hasDigits && /\d/.test(key)));
const keys = hasKeys && own.filter((key) => !key).length <= free.length ? own.map((key) => key ?? free.shift()) : [];

let state = {chosen: Array(total).fill(null), history: [], place: 0};
let isKept = true, isSaved = true;
try {
  state = JSON.parse(localStorage.getItem(task.key)) ?? state;
} catch { /* the browser allows no storage; the warning on leaving remains */ }

const buttons = task.labels.map(({name}, label) => {
  const button = $("classes").appendChild(document.createElement("button"));
  if (keys.length) button.appendChild(document.createElement("kbd")).textContent = keys[label];
  button.append(name);
  button.onclick = () => choose(label);
  return button;
});

function choose(label) {
  if (state.place === total) return;
  state.history.push([state.place, state.chosen[state.place]]);
  state.chosen[state.place] = label;
  isSaved = false;
  go(state.place + 1);
}

function undo() {
  if (!state.history.length) return;
  const [place, before] = state.history.pop();
  state.chosen[place] = before;
  isSaved = false;
  go(place);
}

function go(place) {
  state.place = Math.max(0, Math.min(place, total));
  try {
    localStorage.setItem(task.key, JSON.stringify(state));
  } catch {
    isKept = false;
  }
  show();
}

function show() {
  const labelled = state.chosen.filter((label) => label !== null).length, isOver = state.place === total;
  $("picture").hidden = isOver;
  $("done").hidden = !isOver;
  if (!isOver) $("picture").src = task.pictures[state.place];
  const blank = state.chosen.indexOf(null);
  $("done").textContent = blank < 0 ? "All are labelled. Save the CSV file."
    : `${total - labelled} without a label; the first is image ${blank + 1}.`;
  $("place").textContent = isOver ? "" : `Image ${state.place + 1} of ${total}`;
  $("count").textContent = `${labelled} of ${total} labelled`;
  Object.assign(document.querySelector("progress"), {max: total, value: labelled});
  const [last] = state.history.at(-1) ?? [];
  $("last").textContent = last === undefined ? "" : `You labelled image ${last + 1} as ${task.labels[state.chosen[last]].name}`;
  $("undo").disabled = !state.history.length;
  $("back").disabled = !state.place;
  $("next").disabled = isOver;
  buttons.forEach((button, label) => button.setAttribute("aria-pressed", state.chosen[state.place] === label));
  $("search").value = "";
  $("search").hidden = keys.length > 0;
  filter();
  if (!keys.length) $("search").focus();
}

// Shows the classes that hold the typed text, and returns the one that Enter takes.
function filter() {
  const typed = $("search").value.trim().toLowerCase(), names = task.labels.map(({name}) => name.toLowerCase());
  const best = [(name) => name === typed, (name) => name.startsWith(typed), (name) => name.includes(typed)]
    .map((fits) => names.findIndex(fits)).find((label) => typed && label >= 0);
  buttons.forEach((button, label) => {
    button.hidden = !names[label].includes(typed);
    button.setAttribute("aria-pressed", label === (typed ? best : state.chosen[state.place]));
  });
  return best;
}

function save() {
  const [header, ...rows] = task.table, column = header.indexOf("label");
  const filled = rows.map((row, place) => row.with(column, task.labels[state.chosen[place]]?.cell ?? ""));
  const quoted = (cell) => /[",\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell;
  const text = [header, ...filled].map((row) => row.map(quoted).join(",") + "\r\n").join("");
  const href = URL.createObjectURL(new Blob(["\ufeff", text], {type: "text/csv"}));
  Object.assign(document.createElement("a"), {href, download: task.file}).click();
  isSaved = true;
}

$("save").onclick = save;
$("undo").onclick = undo;
$("back").onclick = () => go(state.place - 1);
$("next").onclick = () => go(state.place + 1);
$("search").oninput = filter;
// A clicked button would keep the focus, and Space or Enter would then label the next image with it.
document.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
window.addEventListener("beforeunload", (event) => isSaved || isKept || event.preventDefault());
document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  let action;
  if (event.ctrlKey || event.metaKey) action = {z: undo, s: save}[key];
  else if ($("search").value) action = key === "enter" && filter() !== undefined && (() => choose(filter()));
  else if (keys.includes(key) && !event.altKey) action = () => choose(keys.indexOf(key));
  else action = {backspace: undo, arrowleft: $("back").onclick, arrowright: $("next").onclick}[key];
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) action();  // a key that is held down labels one image
});
show();
