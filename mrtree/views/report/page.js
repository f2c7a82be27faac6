// The report's two charts. They are canvases, since a job may have more shards than a page can have elements.
// Users' text gets here as JSON, and leaves only through fillText and textContent.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const tip = document.getElementById("tip");
const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function duration(seconds) {
  if (seconds < 1) return `${+(seconds * 1000).toPrecision(3)} ms`;
  if (seconds < 120) return `${+seconds.toPrecision(3)} s`;
  return seconds < 7200 ? `${+(seconds / 60).toFixed(1)} min` : `${+(seconds / 3600).toFixed(1)} h`;
}

const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));

// Returns black or white, whichever has more contrast with `rgb`. That is always over WCAG's 4.5 to 1.
function inkOn(rgb) {
  const [r, g, b] = rgb.map((it) => (it <= 10 ? it / 3294 : ((it / 255 + 0.055) / 1.055) ** 2.4));
  return 0.2126 * r + 0.7152 * g + 0.0722 * b > 0.179 ? "#000000" : "#ffffff";
}

// Keeps `canvas` drawn by `draw(pen, width)`, which returns its boxes, each `of` some thing.
// `describe(thing)` gives a thing's lines. `move(thing, key)` gives the thing that a key selects, if any.
function chart(canvas, height, { draw, describe, first, move }) {
  const caption = canvas.nextElementSibling;
  const lines = (thing) => describe(thing).filter(Boolean);
  let boxes = [];
  let selected = first;

  function redraw() {
    const width = canvas.clientWidth;
    canvas.style.height = `${height}px`;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `12px ${css("mono")}`;
    pen.textBaseline = "middle";
    boxes = draw(pen, width);
    const box = document.activeElement === canvas && boxes.find((it) => it.of === selected);
    if (!box) return;
    for (const [colour, lineWidth] of [[css("card"), 5], [css("ink"), 2]]) {
      Object.assign(pen, { strokeStyle: colour, lineWidth });
      pen.strokeRect(box.x + 1, box.y + 1, Math.max(box.w - 2, 2), Math.max(box.h - 2, 2));
    }
  }
  function select(thing) {
    selected = thing;
    caption.textContent = lines(thing).join(" · ");
    redraw();
  }
  const at = ({ offsetX: x, offsetY: y }) =>
    boxes.findLast((box) => x >= box.x && x < box.x + box.w && y >= box.y && y < box.y + box.h)?.of;

  canvas.addEventListener("mousemove", (event) => {
    const thing = at(event);
    tip.hidden = !thing;
    if (!thing) return;
    tip.textContent = lines(thing).join("\n");
    tip.style.left = `${Math.max(4, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.min(event.clientY + 18, innerHeight - tip.offsetHeight - 4)}px`;
  });
  canvas.addEventListener("mouseleave", () => (tip.hidden = true));
  canvas.addEventListener("click", (event) => {
    const thing = at(event);
    if (thing) select(move(thing, "Enter") ?? thing);
  });
  canvas.addEventListener("keydown", (event) => {
    const thing = event.altKey || event.ctrlKey || event.metaKey ? null : move(selected, event.key);
    if (!thing) return;
    event.preventDefault();
    select(thing);
  });
  canvas.addEventListener("focus", () => select(selected));
  canvas.addEventListener("blur", redraw);
  addEventListener("resize", redraw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  redraw();
  return redraw;
}

// Returns the thing in `row` that a sideways key leads to from `thing`.
function along(row, thing, key) {
  const at = row.indexOf(thing);
  const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: row.length - 1 }[key];
  return to === undefined ? null : (row[to] ?? thing);
}

// Shards come parents first, in input order. Link them, and add up the time and the failures below each.
function link(rows) {
  const open = [];
  const shards = rows.map(([path, level, items, state, own, failures, first, last]) => {
    const parent = open[level + 1];
    const shard = { path, level, items, state, own, seconds: own, failures, first, last, parent, children: [] };
    parent?.children.push(shard);
    return (open[level] = shard);
  });
  for (const shard of [...shards].reverse()) {
    if (!shard.parent) continue;
    shard.parent.seconds += shard.seconds;
    shard.parent.failures += shard.failures;
  }
  return shards;
}

function icicle(section, stage) {
  const shards = link(stage.shards);
  const root = shards[0];
  const row = Math.max(20, Math.min(46, 300 / root.level));
  const slowest = [];
  for (const shard of shards) slowest[shard.level] = Math.max(slowest[shard.level] ?? 0, shard.seconds);
  let zoomed = root;

  function draw(pen, width) {
    const byTime = section.querySelector("input[value=time]").checked && zoomed.seconds > 0;
    const weight = (shard) => (byTime ? shard.seconds : shard.items);
    const names = ["quick", "slow", "reused", "unfinished", "running", "failed"];
    const colours = Object.fromEntries(names.map((name) => [name, channels(css(name))]));
    const boxes = [];
    function place(shard, x, w) {
      boxes.push({ x, y: (root.level - shard.level) * row, w, h: row - 2, of: shard });
    }
    function spread(shard, x, w) {
      place(shard, x, w);
      for (const child of shard.children) {
        const share = (w * weight(child)) / (weight(shard) || 1);
        spread(child, x, share);
        x += share;
      }
    }
    for (let above = zoomed.parent; above; above = above.parent) place(above, 0, width);
    spread(zoomed, 0, width);

    // A failure must show even where a pixel holds many shards, so it is drawn last, and wider.
    const failed = (box) => box.of.state === "failed" && !box.of.children.length;
    const ordered = [...boxes.filter((box) => !failed(box)), ...boxes.filter(failed)];
    for (const box of ordered) {
      const shard = box.of;
      const heat = shard.seconds / (slowest[shard.level] || 1);
      const rgb =
        colours[shard.state] ?? colours.quick.map((low, i) => Math.round(low + (colours.slow[i] - low) * heat));
      if (failed(box) && box.w < 3) Object.assign(box, { x: Math.min(box.x, width - 3), w: 3 });
      const left = Math.floor(box.x);
      pen.fillStyle = `rgb(${rgb.join()})`;
      pen.fillRect(left, box.y, Math.max(Math.floor(box.x + box.w) - left - (box.w > 5 ? 1 : 0), 1), box.h);
      if (box.w < 24) continue;
      const state = shard.state === "done" ? duration(shard.seconds) : shard.state;
      const full = `${shard.path}  ${count(shard.items, "item")} · ${state}`;
      const label = [full, shard.path].find((text) => pen.measureText(text).width < box.w - 7);
      pen.fillStyle = inkOn(rgb);
      if (label) pen.fillText(label, box.x + (box.w > 60 ? 9 : 3), box.y + box.h / 2);
    }
    return ordered;
  }

  const describe = (shard) => [
    `${shard.path}  ${shard.state}`,
    count(shard.items, "item") + (shard.children.length ? ` in ${count(shard.children.length, "shard")}` : ""),
    shard.seconds &&
      `${duration(shard.seconds)} of work` + (shard.children.length ? `, ${duration(shard.own)} of it here` : ""),
    shard.failures && count(shard.failures, "failure"),
    shard.first,
    shard.last && `… ${shard.last}`,
  ];

  function move(shard, key) {
    if (key === "Enter" || key === " ") return (zoomed = shard);
    if (key === "Escape") return (zoomed = root);
    const level = shards.filter((it) => it.level === shard.level);
    const vertical = { ArrowUp: shard.parent ?? shard, ArrowDown: shard.children[0] ?? shard };
    const next = vertical[key] ?? along(level, shard, key);
    const within = (it, top) => it && (it === top || within(it.parent, top));
    while (next && !within(next, zoomed)) zoomed = zoomed.parent;
    return next;
  }

  const redraw = chart(section.querySelector("canvas"), root.level * row, { draw, describe, first: root, move });
  section.addEventListener("change", redraw);
}

function timeline(canvas, tasks) {
  const workers = [...new Set(tasks.map(([worker]) => worker))].sort((a, b) => a - b);
  const lanes = new Map(workers.map((worker, lane) => [worker, lane]));
  const row = Math.max(6, Math.min(30, Math.floor(400 / workers.length)));
  const end = tasks.reduce((latest, [, start, seconds]) => Math.max(latest, start + seconds), 0.001);
  const bottom = workers.length * row;
  const left = 76;

  function draw(pen, width) {
    const scale = (width - left) / end;
    const colours = { map: css("map"), reduce: css("reduce"), lost: css("failed") };
    const unit = end > 7200 ? 3600 : end > 120 ? 60 : 1;
    const rough = (end / unit) * (Math.min(110, (width - left) / 4) / (width - left));
    const step = unit * [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
    for (let time = 0; time * scale < width - left - 50; time += step) {
      pen.fillStyle = css("rule");
      pen.fillRect(left + Math.round(time * scale), 0, 1, bottom + 18);
      pen.fillStyle = css("faint");
      pen.fillText(time ? duration(time) : "0", left + time * scale + 5, bottom + 12);
    }
    workers.forEach((worker, lane) => {
      if (lane % Math.ceil(14 / row) === 0) pen.fillText(`worker ${worker}`, 0, (lane + 0.5) * row);
    });
    return tasks.map((task) => {
      const [worker, start, seconds, kind, , lost] = task;
      const w = Math.max(seconds * scale, 1);
      const box = { x: left + start * scale, y: lanes.get(worker) * row + 1, w, h: row * 0.85 - 1, of: task };
      pen.fillStyle = colours[lost ? "lost" : kind];
      pen.fillRect(box.x, box.y, w > 4 ? w - 1 : w, box.h);
      return box;
    });
  }

  const describe = ([worker, start, seconds, kind, shard, lost]) => [
    `${kind} ${shard}`,
    `worker ${worker}`,
    `${duration(seconds)}, from ${duration(start)}`,
    lost && "its worker died or was stopped",
  ];

  function move(task, key) {
    const lane = (index) => tasks.filter(([worker]) => worker === workers[index]).sort((a, b) => a[1] - b[1]);
    const step = { ArrowUp: -1, ArrowDown: 1 }[key];
    if (!step) return along(lane(lanes.get(task[0])), task, key);
    const others = lane(lanes.get(task[0]) + step);
    return others.findLast(([, start]) => start <= task[1]) ?? others[0] ?? task;
  }

  chart(canvas, bottom + 22, { draw, describe, first: tasks[0], move });
}

async function copy(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected"; // the browser keeps the clipboard from this page
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

document.querySelectorAll("section.stage").forEach((section, index) => icicle(section, data.stages[index]));
if (data.tasks.length) timeline(document.getElementById("timeline"), data.tasks);
for (const button of document.querySelectorAll(".command button")) button.addEventListener("click", () => copy(button));
