// Looks up the answer that the model gave, when the report was made, for the switches that are flipped.
const { classNames, answers } = JSON.parse(document.getElementById("answers").textContent);

document.querySelectorAll(".sample").forEach((card, sample) => {
  const switches = [...card.querySelectorAll("input")];

  function show() {
    let combination = 0;
    switches.forEach((input, bit) => {
      const flipped = input.checked !== input.defaultChecked;
      input.closest("tr").classList.toggle("changed", flipped);
      if (flipped) combination += 2 ** bit;
    });
    const row = answers[sample][combination];
    const count = row.length / 2;
    const percent = (place) => `${(row[count + place] / 10).toFixed(1)}%`;
    const runnersUp = row.slice(1, count).map((label, place) => `${classNames[label]} (${percent(place + 1)})`);
    card.querySelector(".label").textContent = classNames[row[0]];
    card.querySelector(".confidence").textContent = percent(0);
    card.querySelector(".others").textContent = `then ${runnersUp.join(", ")}`;
  }

  card.addEventListener("change", show);
  show();
});

const browser = document.getElementById("browser");
if (browser) {
  const form = browser.querySelector("form");
  const images = JSON.parse(document.getElementById("browsed").textContent).sort((a, b) => a.confidence - b.confidence);
  for (const image of images) {
    image.figure = document.createElement("figure");
    const caption = document.createElement("figcaption");
    const picture = Object.assign(new Image(), { src: image.url, alt: image.file, title: image.file });
    caption.textContent = `${classNames[image.label]} ${Math.round(100 * image.confidence)}%`;
    image.figure.append(picture, caption);
  }

  function filter() {
    const { label, concept, state, least, most } = Object.fromEntries(new FormData(form));
    const has = (image) => (state === "unusual" ? image.unusual : image.present).includes(Number(concept));
    const found = images.filter(
      (image) =>
        (!label || image.label === Number(label)) &&
        (!concept || has(image) !== (state === "absent")) &&
        image.confidence >= least / 100 &&
        image.confidence <= (most === "" ? 1 : most / 100),
    );
    browser.querySelector(".found").replaceChildren(...found.map((image) => image.figure));
    browser.querySelector(".count").textContent = found.length;
  }

  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  filter();
}

// A box's value is its concept's name, quoted for a shell. A concept may have two boxes.
const edit = document.getElementById("edit");
const boxes = [...document.querySelectorAll(".removal input")];
for (const box of boxes) {
  box.addEventListener("change", () => {
    for (const other of boxes) if (other.value === box.value) other.checked = box.checked;
    const words = [...new Set(boxes.filter((own) => own.checked).map((own) => own.value))];
    const [flags, names] = [true, false].map((isFlag) => words.filter((word) => word.startsWith("--") === isFlag));
    const removed = [...(names.length ? ["--remove", ...names] : []), ...flags];
    edit.querySelector("code").textContent = [edit.dataset.start, ...removed, edit.dataset.end].join(" ");
    edit.hidden = !words.length;
  });
}
