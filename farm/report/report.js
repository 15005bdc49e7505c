"use strict";
const {charts, dates, losses} = JSON.parse(document.getElementById("data").textContent);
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

function draw(id, points, trace, xaxis, yaxis, showlegend = false) {
    const holder = document.getElementById(id);
    if (!holder) return () => {};
    holder.parentNode.hidden = !points.length;
    const layout = {
        margin: {l: 10, r: 10, t: 10, b: 10}, font: {size: 11}, showlegend,
        xaxis: {automargin: true, ...xaxis}, yaxis: {automargin: true, ...yaxis},
    };
    return () => points.length && Plotly.newPlot(holder, [trace].flat(), layout, {displayModeBar: false, responsive: true});
}

function bars(id, points, colour, xaxis) {
    const trace = {type: "bar", orientation: "h", x: column(points, 1), y: column(points, 0).map(asText), marker: {color: colour}};
    return draw(id, points, trace, xaxis, {type: "category", autorange: "reversed", dtick: 1, ticksuffix: " "});
}

// A figure for each parameter, all on one scale of time.
function byValue(parameters, unit, size) {
    const grid = document.getElementById("parameters");
    if (!grid) return [];
    for (const holder of grid.querySelectorAll("figure > div")) Plotly.purge(holder);
    grid.replaceChildren();
    grid.parentNode.hidden = !parameters.length;
    const every = parameters.flatMap(([, values]) => values);
    const least = Math.min(...column(every, 1)) / size, most = Math.max(...column(every, 5)) / size;
    const scale = most > 10 * least ? {type: "log", dtick: most > 1e3 * least ? 1 : "D2", minorloglabels: "complete", range: [Math.log10(least / 1.2), Math.log10(most * 1.2)]} : {range: [0, most * 1.05]};
    return parameters.map(([name, values], number) => {
        const [figure, caption, holder] = ["figure", "figcaption", "div"].map(tag => document.createElement(tag));
        caption.textContent = name;
        holder.id = `parameter-${number}`;
        figure.append(caption, holder);
        grid.append(figure);
        const x = values.map((_, at) => at);
        const [lowerfence, q1, median, q3, upperfence] = [1, 2, 3, 4, 5].map(at => column(values, at).map(time => time / size));
        const traces = [
            {type: "box", x, lowerfence, q1, median, q3, upperfence, line: {color: BLUE, width: 1}},
            {x, y: lowerfence, name: "fastest", mode: "markers", marker: {color: COLOURS.gain, size: 7}},
        ];
        return draw(holder.id, values, traces, {tickvals: x, ticktext: column(values, 0).map(asText), zeroline: false}, {title: {text: unit}, ...scale});
    });
}

function show() {
    const {steps = [], importance = [], effects = [], parameters = [], history: results = []} = charts[picker?.value] ?? {};
    for (const row of document.querySelectorAll("tr[data-task]")) row.classList.toggle("chosen", row.dataset.task === picker?.value);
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
        ...byValue(parameters, unit, size),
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
picker?.addEventListener("change", show);
show();
const lines = losses.map(([kernel, points]) => ({name: asText(kernel), x: column(points, 0), y: column(points, 1), mode: "lines+markers"}));
draw("losses", losses, lines, {type: "date", nticks: 4}, {tickformat: ".1%", rangemode: "tozero"}, true)();
