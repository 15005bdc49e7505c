"use strict";
const {charts, dates} = JSON.parse(document.getElementById("data").textContent);
const picker = document.getElementById("task");
const BLUE = "#2f6db5", COLOURS = {regression: "#b3261e", gain: "#17713a"};

function sortBy(head) {
    const body = head.closest("table").tBodies[0], sign = head.ariaSort === "ascending" ? -1 : 1;
    for (const other of head.parentNode.cells) other.ariaSort = null;
    head.ariaSort = sign > 0 ? "ascending" : "descending";
    const words = new Intl.Collator(undefined, {numeric: true});
    body.append(...[...body.rows].sort((...rows) => {
        const [a, b] = rows.map(row => row.cells[head.cellIndex]);
        if (!("value" in a.dataset)) return sign * words.compare(a.textContent, b.textContent);
        // A cell with no number goes last, either way.
        return !a.dataset.value - !b.dataset.value || sign * (a.dataset.value - b.dataset.value);
    }));
}

function filter(input) {
    const words = input.value.toLowerCase().split(/\s+/);
    for (const row of document.getElementById(input.dataset.filters).tBodies[0].rows) {
        const text = [...row.cells].map(cell => cell.textContent).join(" ").toLowerCase();
        row.hidden = !words.every(word => text.includes(word));
    }
}

// Plotly reads tags in its labels.
const asText = text => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const column = (points, index) => points.map(point => point[index]);

function draw(id, points, trace, xaxis, yaxis) {
    const holder = document.getElementById(id);
    holder.parentNode.hidden = !points.length;
    const layout = {
        margin: {l: 10, r: 10, t: 10, b: 10}, font: {size: 11}, showlegend: false,
        xaxis: {automargin: true, ...xaxis}, yaxis: {automargin: true, ...yaxis},
    };
    return () => points.length && Plotly.newPlot(holder, [trace], layout, {displayModeBar: false, responsive: true});
}

function bars(id, points, colour, xaxis) {
    const trace = {type: "bar", orientation: "h", x: column(points, 1), y: column(points, 0).map(asText), marker: {color: colour}};
    return draw(id, points, trace, xaxis, {type: "category", autorange: "reversed", dtick: 1, ticksuffix: " "});
}

function show() {
    const {steps = [], importance = [], effects = [], history: results = []} = charts[picker.value] ?? {};
    for (const row of document.querySelectorAll("tr[data-task]")) row.classList.toggle("chosen", row.dataset.task === picker.value);
    effects.sort((a, b) => a[1] - b[1]);
    const least = Math.min(...column(steps, 1)), [unit, size] = least < 1 ? ["us", 1e-3] : least < 1e3 ? ["ms", 1] : ["s", 1e3];
    const times = points => column(points, 1).map(time => time / size);
    const isWide = steps.length && steps[0][1] > 10 * least;
    const converging = {x: column(steps, 0), y: times(steps), mode: "lines+markers", line: {shape: "hv", color: BLUE}, marker: {size: 5}};
    const history = {
        x: results.map(([sweep]) => dates[sweep]), y: times(results), text: column(results, 2), mode: "lines+markers", line: {color: BLUE},
        marker: {size: 8, color: results.map(result => COLOURS[result[2]] ?? BLUE)},
    };
    // All are shown or hidden before any is drawn, since that settles their widths.
    [
        draw("steps", steps, converging, {title: {text: "trials"}}, {title: {text: unit}, type: isWide ? "log" : "linear", rangemode: "tozero"}),
        bars("importance", importance, BLUE, {tickformat: ".0%", range: [0, 1]}),
        bars("effects", effects, effects.map(effect => COLOURS[effect[1] > 0 ? "regression" : "gain"]), {tickformat: "+.1%"}),
        draw("winner-times", results, history, {type: "date", nticks: 4}, {title: {text: unit}, rangemode: "tozero"}),
    ].forEach(plot => plot());
}

for (const head of document.querySelectorAll("th")) head.addEventListener("click", () => sortBy(head));
for (const input of document.querySelectorAll("[data-filters]")) input.addEventListener("input", () => filter(input));
for (const row of document.querySelectorAll("tr[data-task]")) {
    row.addEventListener("click", () => {
        if (!(row.dataset.task in charts)) return;
        picker.value = row.dataset.task;
        show();
        picker.closest("section").scrollIntoView({block: "nearest"});
    });
}
picker.addEventListener("change", show);
show();
