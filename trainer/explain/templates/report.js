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
