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
const css3 = (rgb) => `rgb(${rgb.join()})`;

// Keeps `canvas` drawn by `draw(pen, width)`, which returns the boxes that have a tooltip.
function chart(canvas, height, draw, describe) {
  let boxes = [];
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
  }
  const at = ({ offsetX: x, offsetY: y }) =>
    boxes.findLast((box) => x >= box.x && x < box.x + box.w && y >= box.y && y < box.y + box.h)?.of;
  canvas.addEventListener("mousemove", (event) => {
    const thing = at(event);
    tip.hidden = !thing;
    if (!thing) return;
    tip.textContent = describe(thing).filter(Boolean).join("\n");
    tip.style.left = `${Math.max(4, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.min(event.clientY + 18, innerHeight - tip.offsetHeight - 4)}px`;
  });
  canvas.addEventListener("mouseleave", () => (tip.hidden = true));
  addEventListener("resize", redraw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  redraw();
  return { redraw, at };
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
  let focus = root;

  function draw(pen, width) {
    const byTime = section.querySelector("input[value=time]").checked && focus.seconds > 0;
    const weight = (shard) => (byTime ? shard.seconds : shard.items);
    const names = ["quick", "slow", "reused", "waiting", "running", "failed"];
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
    for (let above = focus.parent; above; above = above.parent) place(above, 0, width);
    spread(focus, 0, width);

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
      pen.fillStyle = css3(rgb);
      pen.fillRect(left, box.y, Math.max(Math.floor(box.x + box.w) - left - (box.w > 5 ? 1 : 0), 1), box.h);
      if (box.w < 24) continue;
      const full = `${shard.path}  ${count(shard.items, "item")} · ${duration(shard.seconds)}`;
      const label = [full, shard.path].find((text) => pen.measureText(text).width < box.w - 7);
      pen.fillStyle = 0.3 * rgb[0] + 0.6 * rgb[1] + 0.1 * rgb[2] > 150 ? "#16202e" : "#ffffff";
      if (label) pen.fillText(label, box.x + (box.w > 60 ? 9 : 3), box.y + box.h / 2);
    }
    return ordered;
  }

  const canvas = section.querySelector("canvas");
  const { redraw, at } = chart(canvas, root.level * row, draw, (shard) => [
    `${shard.path}  ${shard.state}`,
    count(shard.items, "item") + (shard.children.length ? ` in ${count(shard.children.length, "shard")}` : ""),
    `${duration(shard.seconds)} of work` + (shard.children.length ? `, ${duration(shard.own)} of it here` : ""),
    shard.failures && count(shard.failures, "failure"),
    shard.first,
    shard.last && `… ${shard.last}`,
  ]);
  canvas.addEventListener("click", (event) => {
    focus = at(event) ?? focus;
    redraw();
  });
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
    const colours = { map: css("map"), reduce: css("reduce") };
    const unit = end > 7200 ? 3600 : end > 120 ? 60 : 1;
    const rough = (end / unit) * (110 / (width - left));
    const step = unit * [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
    for (let time = 0; time * scale < width - left - 50; time += step) {
      pen.fillStyle = css("rule");
      pen.fillRect(left + Math.round(time * scale), 0, 1, bottom + 18);
      pen.fillStyle = css("faint");
      pen.fillText(time ? duration(time) : "0", left + time * scale + 5, bottom + 12);
    }
    workers.forEach((worker, lane) => {
      if (lane % Math.ceil(14 / row) === 0) pen.fillText(`worker ${worker + 1}`, 0, (lane + 0.5) * row);
    });
    return tasks.map((task) => {
      const [worker, start, seconds, kind] = task;
      const w = Math.max(seconds * scale, 1);
      const box = { x: left + start * scale, y: lanes.get(worker) * row + 1, w, h: row * 0.85 - 1, of: task };
      pen.fillStyle = colours[kind];
      pen.fillRect(box.x, box.y, w > 4 ? w - 1 : w, box.h);
      return box;
    });
  }

  chart(canvas, bottom + 22, draw, ([, start, seconds, kind, shard]) => [
    `${kind} ${shard}`,
    `${duration(seconds)}, from ${duration(start)}`,
  ]);
}

document.querySelectorAll("section.stage").forEach((section, index) => icicle(section, data.stages[index]));
if (data.tasks.length) timeline(document.getElementById("timeline"), data.tasks);
