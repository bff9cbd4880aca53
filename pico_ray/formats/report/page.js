"use strict";
// Users' text reaches the page only as text nodes and attribute values, never as markup.

const ASPECTS = ["population", "intervention", "outcome", "mesh"];
const HEADINGS = ["Population", "Intervention", "Outcome", "MeSH"];
const INTERVENTION = 1, OUTCOME = 2;
const PAGE = 20, FACET = 7, MAP = 7, LARGE_MAP = 30;

const $ = (selector) => document.querySelector(selector);
const format = new Intl.NumberFormat("en").format;

function element(name, properties = {}, ...children) {
  const node = Object.assign(document.createElement(name), properties);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}
const letter = (aspect) => element("span", { className: `letter ${ASPECTS[aspect]}`, title: HEADINGS[aspect] });
const quiet = (...children) => element("div", { className: "quiet" }, ...children);

// The data. A tag is [concept, score, start, end], of which the last three may be missing. A span is [aspect, start, end].

const about = JSON.parse($(".about").textContent);
const concepts = about.concepts.map(([aspect, id, name]) => ({ aspect, id, name }));
const packed = document.querySelectorAll(".exports");
const records = [];
document.querySelectorAll(".records").forEach((node, group) => {
  JSON.parse(node.textContent).forEach((record, place) => records.push(Object.assign(record, { group, place })));
  node.remove();
});
const hasSpans = records.some((record) => record.spans.length);
const hasScores = records.some((record) => record.tags.some((tag) => tag[1] !== null));
if (hasSpans) addPhrases();
const aspects = [0, 1, 2, 3].filter((aspect) => concepts.some((concept) => concept.aspect === aspect));
const aspectOf = Uint8Array.from(concepts, (concept) => concept.aspect);

/** An aspect without any concepts is filtered by its marked phrases instead. */
function addPhrases() {
  const known = ASPECTS.map((_, aspect) => (concepts.some((concept) => concept.aspect === aspect) ? null : new Map()));
  for (const record of records) {
    const seen = new Set();
    for (const [aspect, start, end] of record.spans) {
      if (!known[aspect]) continue;
      const name = record.text.slice(start, end).toLowerCase().replace(/[\s.,;:-]+$/, "");
      if (!known[aspect].has(name)) known[aspect].set(name, concepts.push({ aspect, id: name, name, phrase: true }) - 1);
      const number = known[aspect].get(name);
      if (!seen.has(number)) record.tags.push([number, null, start, end]);
      seen.add(number);
    }
  }
}

/** The records of one group in each export format. */
async function unpack(group) {
  const binary = atob(JSON.parse(packed[group].textContent)), bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// Filtering.

const state = { chosen: new Set(), cell: null, floor: 0, page: 0, limits: ASPECTS.map(() => FACET), mapSize: MAP };
let terms = [], found = records, beforeCell = records, listed = records, counts;

const reaches = (tag) => tag[1] === null || tag[1] >= state.floor;
const has = (record, concept) => record.tags.some((tag) => tag[0] === concept && reaches(tag));

function search() {
  const parts = [...$("#search").value.matchAll(/(-?)(?:["“]([^"”]*)["”]?|(\S+))/g)];
  terms = parts.flatMap(([, minus, phrase, word]) => {
    const source = (phrase ?? word).trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/\s+/g, "\\s+");
    if (!source || source === "-") return [];
    const pattern = new RegExp(source, "i");
    return { wanted: !minus, pattern, named: concepts.map((concept) => pattern.test(concept.name)) };
  });
  const holds = (record, { pattern, named }) =>
    pattern.test(record.text) || pattern.test(record.id) || pattern.test(record.source) ||
    record.tags.some((tag) => named[tag[0]] && reaches(tag));
  found = records.filter((record) => terms.every((term) => holds(record, term) === term.wanted));
  filter();
}

/** A list's counts leave out its own ticks, so that each says how many records a tick would give. */
function filter() {
  const needed = [...state.chosen].reduce((mask, concept) => mask | (1 << aspectOf[concept]), 0);
  counts = new Uint32Array(concepts.length);
  beforeCell = [];
  listed = [];
  for (const record of found) {
    let missing = needed;
    if (needed) for (const tag of record.tags) if (state.chosen.has(tag[0]) && reaches(tag)) missing &= ~(1 << aspectOf[tag[0]]);
    if (!missing) beforeCell.push(record);
    if (state.cell && !state.cell.every((concept) => has(record, concept))) continue;
    if (!missing) listed.push(record);
    for (const tag of record.tags) if (!(missing & ~(1 << aspectOf[tag[0]])) && reaches(tag)) counts[tag[0]]++;
  }
  if ($("#order").value === "score") sortByScore();
  state.page = 0;
  redraw(drawFacets, drawMap, drawBar, drawList);
}

/** By the sum over aspects of the best score among the chosen concepts, or among all if none is chosen. */
function sortByScore() {
  const wanted = new Set([...state.chosen, ...(state.cell ?? [])]);
  for (const record of listed) {
    const best = [0, 0, 0, 0];
    for (const [concept, score] of record.tags) {
      if (!wanted.size || wanted.has(concept)) best[aspectOf[concept]] = Math.max(best[aspectOf[concept]], score);
    }
    record.match = best[0] + best[1] + best[2] + best[3];
  }
  listed.sort((a, b) => b.match - a.match);
}

function toggle(concept) {
  if (!state.chosen.delete(concept)) state.chosen.add(concept);
  filter();
}

function chooseCell(cell) {
  state.cell = cell;
  filter();
}

/** The concepts of an aspect that have a count, commonest first. */
function ranked(totals, aspect) {
  const numbers = [];
  totals.forEach((count, concept) => count && aspectOf[concept] === aspect && numbers.push(concept));
  return numbers.sort((a, b) => totals[b] - totals[a]);
}

// Drawing.

/** Controls are replaced when drawn, so the keyboard's place is found again by id. */
function redraw(...parts) {
  const focused = document.activeElement?.id;
  for (const draw of parts) draw();
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

function drawFacets() {
  const wanted = $("#find").value.trim().toLowerCase();
  const matches = ({ id, name }) => !wanted || name.toLowerCase().includes(wanted) || id.toLowerCase() === wanted;
  $("#facets").replaceChildren(...aspects.map((aspect) => {
    const all = ranked(counts, aspect).filter((concept) => matches(concepts[concept]));
    const top = all.slice(0, state.limits[aspect]);
    const ticked = [...state.chosen].filter((concept) => aspectOf[concept] === aspect && !top.includes(concept));
    const rows = [...top, ...ticked].map((concept) => element(
      "label", { style: `--share: ${(100 * counts[concept]) / (counts[top[0]] || 1)}%`, title: [...new Set([concepts[concept].name, concepts[concept].id])].join("\n") },
      element("input", { type: "checkbox", id: `concept-${concept}`, checked: state.chosen.has(concept), onchange: () => toggle(concept) }),
      element("span", { className: "name" }, concepts[concept].name),
      element("span", { className: "number" }, format(counts[concept])),
    ));
    const more = () => {
      state.limits[aspect] += 25;
      redraw(drawFacets);
    };
    return element(
      "section", { className: ASPECTS[aspect] }, element("h2", {}, letter(aspect), " ", HEADINGS[aspect]), rows,
      !rows.length && quiet("None"),
      all.length > top.length && element("button", { className: "plain", id: `more-${aspect}`, onclick: more }, `${format(all.length - top.length)} more`),
    );
  }));
}

/** The map ignores its own chosen cell, so that one can go from cell to cell. */
function drawMap() {
  const totals = new Uint32Array(concepts.length);
  for (const record of beforeCell) for (const tag of record.tags) if (reaches(tag)) totals[tag[0]]++;
  const sides = [INTERVENTION, OUTCOME].map((aspect, side) => {
    const pinned = (concept) => state.chosen.has(concept) || state.cell?.[side] === concept;
    return ranked(totals, aspect).filter((concept, rank) => rank < state.mapSize || pinned(concept));
  });
  const [rows, columns] = sides, place = new Int32Array(concepts.length).fill(-1);
  for (const side of sides) side.forEach((concept, at) => (place[concept] = at));
  const cells = new Uint32Array(rows.length * columns.length);
  for (const record of beforeCell) {
    for (const a of record.tags) {
      if (place[a[0]] < 0 || aspectOf[a[0]] !== INTERVENTION || !reaches(a)) continue;
      for (const b of record.tags) {
        if (place[b[0]] >= 0 && aspectOf[b[0]] === OUTCOME && reaches(b)) cells[place[a[0]] * columns.length + place[b[0]]]++;
      }
    }
  }
  const most = cells.reduce((a, b) => Math.max(a, b), 0);
  const heading = (concept, scope) => element("th", { scope, title: `${concepts[concept].name}: ${format(totals[concept])} records` }, concepts[concept].name);
  const cell = (row, column) => {
    const count = cells[place[row] * columns.length + place[column]];
    const pressed = state.cell?.[0] === row && state.cell[1] === column;
    const label = `${concepts[row].name} and ${concepts[column].name}: ${format(count)} records`;
    return element("td", {}, count > 0 && element("button", {
      id: `cell-${row}-${column}`, title: label, ariaLabel: label, ariaPressed: String(pressed),
      style: `--heat: ${0.1 + 0.65 * Math.sqrt(count / most)}`, onclick: () => chooseCell(pressed ? null : [row, column]),
    }, format(count)));
  };
  $("#map table").replaceChildren(
    element("thead", {}, element("tr", {}, element("th"), columns.map((column) => heading(column, "col")))),
    element("tbody", {}, rows.map((row) => element("tr", {}, heading(row, "row"), columns.map((column) => cell(row, column))))),
  );
  $("#map-size").textContent = state.mapSize === MAP ? "Larger map" : "Smaller map";
  $("#map-size").hidden = rows.length < MAP && columns.length < MAP;
}

function drawBar() {
  const chip = (className, text, onclick) => element("button", { className, onclick, title: "Remove this filter" }, `${text} ✕`);
  const chips = [...state.chosen].map((concept) => chip(ASPECTS[aspectOf[concept]], concepts[concept].name, () => toggle(concept)));
  if (state.cell) chips.push(chip("", state.cell.map((concept) => concepts[concept].name).join(" × "), () => chooseCell(null)));
  if (chips.length || terms.length || state.floor) chips.push(element("button", { className: "plain", id: "clear", onclick: clear }, "Clear all"));
  $("#chosen").replaceChildren(...chips);
  $("#count").textContent = `${format(listed.length)} of ${format(records.length)} records`;
  $("#export-label").textContent = `Export ${format(listed.length)} as`;
  for (const button of $("#export").querySelectorAll("button")) button.disabled = !listed.length;
}

function drawList() {
  const pages = Math.max(1, Math.ceil(listed.length / PAGE));
  state.page = Math.min(Math.max(state.page, 0), pages - 1);
  const cards = listed.slice(state.page * PAGE, (state.page + 1) * PAGE).map(card);
  $("#list").replaceChildren(...(cards.length ? cards : [element("p", {}, "No record matches all of these filters.")]));
  Object.assign($("#page"), { value: state.page + 1, max: pages });
  $("#pages").textContent = format(pages);
  $("#previous").disabled = state.page === 0;
  $("#next").disabled = state.page === pages - 1;
}

function card(record) {
  const tags = record.tags.filter(reaches).sort((a, b) => aspectOf[a[0]] - aspectOf[b[0]]), pieces = [];
  const evidence = tags.filter((tag) => tag.length > 2).map(([concept, , start, end]) => [aspectOf[concept], start, end]);
  const marked = (from, to) => markedText(record.text, from, to, hasSpans ? record.spans : evidence, evidence, pieces);
  const point = (start, end) => pieces.forEach(([node, at]) => node.classList.toggle("pointed", at >= start && at < end));
  const body = record.title + record.text.slice(record.title).search(/\S|$/);
  const rows = tags.map(([concept, score, start, end]) => element(
    "div", { className: "concept", onmouseenter: () => point(start, end), onmouseleave: () => point() },
    element(
      "div", {}, letter(aspectOf[concept]),
      element("button", {
        className: "plain name", title: `Filter by ${concepts[concept].id}`,
        onclick: () => toggle(concept), onfocus: () => point(start, end), onblur: () => point(),
      }, concepts[concept].name),
      score !== null && element("span", { className: "number", title: "Score" }, score.toFixed(2)),
    ),
    end && !concepts[concept].phrase && element("q", { className: "quiet" }, record.text.slice(start, end)),
  ));
  const link = record.link && element("a", { href: record.link, target: "_blank", rel: "noopener" }, new URL(record.link).host);
  return element(
    "article", {},
    element(
      "div", {}, record.title > 0 && element("h3", {}, marked(0, record.title)),
      quiet([record.id, record.source, link].filter(Boolean).flatMap((part, at) => (at ? [" · ", part] : [part]))),
      body < record.text.length ? element("p", { className: "abstract" }, marked(body, record.text.length))
        : quiet(record.title ? "No abstract." : "No text, so not tagged."),
      element("details", { className: "quiet", ontoggle: (event) => showFields(event.target, record) }, element("summary", {}, "All fields")),
    ),
    element("div", { className: "concepts" }, rows.length ? rows : quiet("No concepts.")),
  );
}

/** The text, cut wherever a span, evidence or search hit starts or ends. `pieces` collects each part with its offset. */
function markedText(text, from, to, spans, evidence, pieces) {
  const hits = terms.filter((term) => term.wanted).flatMap(({ pattern }) =>
    [...text.matchAll(new RegExp(pattern, "gi"))].slice(0, 200).map((hit) => [null, hit.index, hit.index + hit[0].length]));
  const edges = [...spans, ...evidence, ...hits].flatMap(([, start, end]) => [start, end]).filter((at) => at > from && at < to);
  const cuts = [...new Set([from, to, ...edges])].sort((a, b) => a - b), nodes = document.createDocumentFragment();
  cuts.slice(0, -1).forEach((at, number) => {
    const covers = ([, start, end]) => start <= at && at < end, over = spans.filter(covers);
    let node = element("span", { className: hits.some(covers) ? "hit" : "" }, text.slice(at, cuts[number + 1]));
    pieces.push([node, at]);
    for (const aspect of new Set(over.map((span) => span[0]))) {
      node = element("mark", { className: ASPECTS[aspect], title: HEADINGS[aspect] }, node);
      if (over.some((span) => span[0] === aspect && span[1] === at)) nodes.append(letter(aspect));
    }
    nodes.append(node);
  });
  return nodes;
}

async function showFields(details, record) {
  if (details.children.length > 1) return;
  const list = details.appendChild(element("dl"));
  const text = (value) => (Array.isArray(value) ? value.map(text).join("; ") : value && typeof value === "object" ? JSON.stringify(value) : String(value ?? ""));
  // A number stays as it was written, however long, and NaN is not JSON.
  const line = (await unpack(record.group))[record.place].jsonl.replace(/"(?:[^"\\]|\\.)*"|(-?(?:\d[\d.e+-]*|Infinity|NaN))/g, (all, number) => (number ? `"${number}"` : all));
  const { ris, medline, ...fields } = JSON.parse(line);
  if (fields.pico?.concepts) delete fields.pico;
  const tags = Object.entries({ ris, medline }).flatMap(([key, value]) => (value?.constructor === Object ? Object.entries(value) : [[key, value]]));
  for (const [key, value] of [...Object.entries(fields), ...tags]) {
    if (text(value) && !(text(value).length > 40 && record.text.includes(text(value)))) list.append(element("dt", {}, key), element("dd", {}, text(value)));
  }
}

// Controls.

async function save(kind) {
  const wanted = listed.slice(), lines = new Array(wanted.length), groups = new Map();
  wanted.forEach((record, at) => (groups.get(record.group) ?? groups.set(record.group, []).get(record.group)).push(at));
  $("#export-label").textContent = "Exporting…";
  for (const [group, places] of groups) {
    const exports = await unpack(group);
    for (const at of places) lines[at] = exports[wanted[at].place][kind];
  }
  const href = URL.createObjectURL(new Blob([kind === "csv" ? `\ufeff${about.header}` : "", ...lines]));
  element("a", { href, download: `${about.name}-${wanted.length}-records.${kind}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
  drawBar();
}

function setFloor(value) {
  state.floor = $("#floor").value = value;
  $("#floor-label output").value = value.toFixed(2);
  search();
}

function clear() {
  state.chosen.clear();
  state.cell = null;
  $("#search").value = "";
  setFloor(0);
}

function turnTo(page) {
  state.page = page;
  drawList();
  $("#bar").scrollIntoView();
}

/** Keys that come while the page is busy are handled together. */
function whenIdle(work) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(work, records.length > 10000 ? 150 : 0);
  };
}

$("#search").oninput = whenIdle(search);
$("#floor").oninput = whenIdle(() => setFloor($("#floor").valueAsNumber));
$("#find").oninput = drawFacets;
$("#order").onchange = filter;
$("#previous").onclick = () => turnTo(state.page - 1);
$("#next").onclick = () => turnTo(state.page + 1);
$("#page").onchange = () => turnTo((Math.floor($("#page").valueAsNumber) || 1) - 1);
$("#map-size").onclick = () => {
  state.mapSize = state.mapSize === MAP ? LARGE_MAP : MAP;
  drawMap();
};
for (const button of $("#export").querySelectorAll("button")) button.onclick = () => save(button.dataset.format);
$("#floor-label").hidden = $("#order").hidden = !hasScores;
$("#map").hidden = !aspects.includes(INTERVENTION) || !aspects.includes(OUTCOME);
$("#legend").append(...aspects.map((aspect) => element("span", {}, letter(aspect), element("mark", { className: ASPECTS[aspect] }, HEADINGS[aspect]))));
clear();
