// Draws the backward graph. Modules are folded so that a large model stays readable; dagre does the layout.
// Names reach the page only through textContent.
(() => {
  const MOST_BOXES = 20; // Modules open by themselves while no more than this many boxes show.
  const SMALLEST_SCALE = 0.8; // A wider drawing scrolls, so that its text stays legible.
  const CHARACTER_WIDTH = 7.3;
  const LONGEST_NAME = 44;
  const FEWEST_BOXES = 3; // So few say nothing, so the next level opens however large it is.
  const [TITLE_HEIGHT, BOX_HEIGHT, REMARK_HEIGHT, BOX_PADDING] = [12, 24, 13, 22];
  const [CUT_HEIGHT, CUT_GAP] = [56, 11]; // The room for a broken edge, and half the gap in it.

  const data = JSON.parse(document.getElementById("graph-data").textContent);
  const svg = document.querySelector("#graph svg");
  const nodes = new Map(data.nodes.map((node, index) => [node.id, { ...node, key: `n${index}`, children: [] }]));
  for (const node of nodes.values()) {
    node.parent = nodes.get(node.parent);
    node.parent?.children.push(node);
  }
  // Reversed, since the gradient flows against the values.
  const edges = data.edges
    .map((edge) => ({ ...edge, from: nodes.get(edge.target), to: nodes.get(edge.source) }))
    .filter((edge) => edge.from && edge.to);
  const roots = [...nodes.values()].filter((node) => !node.parent);
  const open = new Set();

  const ancestors = (node) => (node.parent ? [...ancestors(node.parent), node.parent] : []);
  const descendants = (node) => node.children.flatMap((child) => [child, ...descendants(child)]);
  const shownAs = (node) => ancestors(node).find((ancestor) => !open.has(ancestor)) ?? node;
  const boxes = (level) => level.flatMap((node) => (open.has(node) ? boxes(node.children) : [node]));
  const shortened = (text) =>
    text.length > LONGEST_NAME ? `${text.slice(0, 0.4 * LONGEST_NAME)}\u2026${text.slice(-0.6 * LONGEST_NAME)}` : text;
  // Without the path that its group already shows; but `blocks.3`, not a bare `3`.
  const nameOf = ({ label, parent }) => {
    if (!parent || !label.startsWith(`${parent.label}.`)) return label;
    const own = label.slice(parent.label.length + 1);
    return /^\d/.test(own) ? `${parent.label.split(".").pop()}.${own}` : own;
  };
  const cutLabel = (edge) => `\u2715 ${shortened(`${edge.cut.file.split(/[\\/]/).pop()}:${edge.cut.line}`)}`;

  function openWhatMatters() {
    // One instance of each cut, though a layer that repeats may have it twelve times.
    const shown = new Set();
    for (const edge of edges.filter((edge) => edge.cut)) {
      if (shown.has(edge.anchor)) continue;
      shown.add(edge.anchor);
      const around = new Set([...ancestors(edge.to), edge.to]);
      for (const ancestor of [...ancestors(edge.from), edge.from]) {
        if (around.has(ancestor) && ancestor.children.length) open.add(ancestor);
      }
    }
    // Then whole levels, so that equal layers look equal.
    for (;;) {
      const folded = boxes(roots).filter((node) => node.children.length);
      const growth = folded.reduce((sum, node) => sum + node.children.length - 1, 0);
      const showing = boxes(roots).length;
      if (!folded.length || (showing > FEWEST_BOXES && showing + growth > MOST_BOXES)) return;
      for (const node of folded) open.add(node);
    }
  }

  function add(parent, tag, attributes = {}, text = null) {
    const element = parent.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    if (text !== null) element.textContent = text;
    return element;
  }

  // What a folded module hides that the reader should know about.
  function remarksOn(node, cutInside) {
    const rules = new Set(descendants(node).filter((inner) => inner.kind === "rule").map((rule) => rule.label));
    return [
      ...(rules.size ? [{ kind: "rule", text: shortened(`\u25c6 ${[...rules].join(", ")}`) }] : []),
      ...(cutInside ? [{ kind: "cut", text: "\u2715 cut inside" }] : []),
    ];
  }

  // Residual connections join every layer to all later ones. Keep only the links that no other path implies.
  function dropShortcuts(links) {
    const leaving = new Map();
    for (const link of links.values()) leaving.set(link.from, (leaving.get(link.from) ?? new Set()).add(link));
    for (const [name, link] of links) {
      const others = leaving.get(link.from);
      others.delete(link);
      // A cut is implied only by a path through the same cut, and a whole link only by whole ones.
      const reached = { before: new Set([link.from]), after: new Set() };
      for (const side of ["before", "after"]) {
        for (const node of reached[side]) {
          for (const next of leaving.get(node) ?? []) {
            if (!next.cut) reached[side].add(next.to);
            else if (next.anchor === link.anchor) reached.after.add(next.to);
          }
        }
      }
      if (reached[link.cut ? "after" : "before"].has(link.to)) links.delete(name);
      else others.add(link);
    }
  }

  // The links between the boxes that show, and the folded boxes that hide a cut.
  function visibleLinks() {
    const links = new Map();
    const cutInside = new Set();
    for (const edge of edges) {
      const [from, to] = [shownAs(edge.from), shownAs(edge.to)];
      if (from === to && edge.cut) cutInside.add(from);
      if (from !== to) links.set(`${from.key} ${to.key} ${edge.anchor}`, { ...edge, from, to });
    }
    for (const [name, { cut, from, to }] of links) {
      // The gradient does reach this box, which already says that it is cut further in.
      if (cut && cutInside.has(to) && links.has(`${from.key} ${to.key} null`)) links.delete(name);
    }
    dropShortcuts(links);
    return { links, cutInside };
  }

  function layOut() {
    const graph = new dagre.graphlib.Graph({ compound: true, multigraph: true });
    graph.setGraph({ ranksep: 14, nodesep: 28, edgesep: 14, marginx: 14, marginy: 14 });
    const { links, cutInside } = visibleLinks();
    const linked = new Set([...links.values()].flatMap((link) => [link.from, link.to]));

    const place = (node) => {
      const group = `${node.key} group`;
      if (open.has(node)) {
        graph.setNode(group, { node, isGroup: true });
        if (node.parent) graph.setParent(group, `${node.parent.key} group`);
        node.children.forEach(place);
        // An edge cannot end on a group, so an open module's own operations get a box inside it.
        if (!linked.has(node)) return;
      }
      const folded = node.children.length > 0 && !open.has(node);
      const label = shortened(nameOf(node)) + (folded ? " +" : "");
      const remarks = open.has(node) ? [] : remarksOn(node, cutInside.has(node));
      const longest = Math.max(label.length, ...remarks.map((remark) => remark.text.length));
      const size = { width: longest * CHARACTER_WIDTH + BOX_PADDING, height: BOX_HEIGHT + REMARK_HEIGHT * remarks.length };
      graph.setNode(node.key, { node, folded, label, remarks, ...size });
      const container = open.has(node) ? node : node.parent;
      if (container) graph.setParent(node.key, `${container.key} group`);
    };
    roots.forEach(place);
    for (const [name, link] of links) {
      const room = link.cut && { width: cutLabel(link).length * CHARACTER_WIDTH, height: CUT_HEIGHT, labelpos: "c" };
      graph.setEdge(link.from.key, link.to.key, { link, ...room }, name);
    }
    dagre.layout(graph);
    makeRoomForTitles(graph);
    return graph;
  }

  // dagre gives a group no header, so push down everything below each group's top edge.
  function makeRoomForTitles(graph) {
    const all = graph.nodes().map((key) => graph.node(key));
    const tops = [...new Set(all.filter((box) => box.isGroup).map((box) => box.y - box.height / 2))];
    const lowered = (y) => y + TITLE_HEIGHT * tops.filter((top) => top < y).length;
    for (const box of all) {
      const [top, bottom] = [lowered(box.y - box.height / 2), lowered(box.y + box.height / 2)];
      Object.assign(box, { y: (top + bottom) / 2, height: bottom - top });
    }
    for (const edge of graph.edges().map((key) => graph.edge(key))) {
      edge.points = edge.points.map(({ x, y }) => ({ x, y: lowered(y) }));
      edge.y = lowered(edge.y);
    }
    graph.graph().height = lowered(graph.graph().height);
  }

  function makeToggle(element, node) {
    const toggle = () => {
      if (!open.delete(node)) open.add(node);
      draw();
      svg.querySelector(`[data-key="${node.key}"]`).focus();
    };
    element.dataset.key = node.key;
    element.setAttribute("role", "button");
    element.setAttribute("tabindex", "0");
    element.setAttribute("aria-expanded", open.has(node));
    element.addEventListener("click", toggle);
    element.addEventListener("keydown", (event) => event.key === "Enter" && toggle());
  }

  function drawBox(box) {
    const { node, x, y, width, height } = box;
    const [left, top] = [x - width / 2, y - height / 2];
    const stranded = node.stranded || (box.folded && descendants(node).some((inner) => inner.stranded));
    const kind = box.isGroup ? "group" : `node ${node.kind}${stranded ? " stranded" : ""}`;
    const element = add(svg, "g", { class: kind });
    add(element, "title", {}, node.label);
    add(element, "rect", { x: left, y: top, width, height, rx: node.kind === "rule" ? 12 : 4 });
    if (box.isGroup || box.folded) makeToggle(element, node);
    if (box.isGroup) {
      const room = Math.floor((width - 12) / CHARACTER_WIDTH) - 2;
      const name = nameOf(node);
      const title = name.length > room ? `\u2026${name.slice(1 - room)}` : name;
      add(element, "text", { x: left + 6, y: top + 9 }, `\u2212 ${title}`);
      return;
    }
    add(element, "text", { x, y: top + BOX_HEIGHT / 2 }, box.label);
    box.remarks.forEach((remark, row) => {
      const middle = top + BOX_HEIGHT / 2 + REMARK_HEIGHT * (row + 1);
      add(element, "text", { x, y: middle, class: `inside ${remark.kind}` }, remark.text);
    });
  }

  function curve(points) {
    const at = (point) => `${point.x} ${point.y}`;
    const middle = (a, b) => ({ x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 });
    const bends = points.slice(1, -1).map((point, index) => `Q${at(point)} ${at(middle(point, points[index + 2]))}`);
    return `M${at(points[0])}L${at(middle(points[0], points[1]))}${bends.join("")}L${at(points.at(-1))}`;
  }

  function drawEdge({ link, points, x, y }) {
    const element = add(svg, "g", { class: link.cut ? "edge cut" : "edge" });
    let pieces = [points];
    if (link.cut) {
      // Two stubs, with the line of the cut in the gap between them.
      const side = Math.sign(points.at(-1).y - points[0].y) || 1;
      const beyond = (direction) => points.filter((point) => direction * (point.y - y) > CUT_GAP + 1);
      pieces = [
        [...beyond(-side), { x, y: y - CUT_GAP * side }],
        [{ x, y: y + CUT_GAP * side }, ...beyond(side)],
      ].filter((piece) => piece.length > 1);
      const anchor = add(element, "a", { href: `#${link.anchor}` });
      add(anchor, "title", {}, link.cut.source ?? "");
      add(anchor, "text", { x, y }, cutLabel(link));
    }
    for (const piece of pieces) add(element, "path", { d: curve(piece) });
    const [before, tip] = (pieces.at(-1) ?? points).slice(-2);
    const angle = (Math.atan2(tip.y - before.y, tip.x - before.x) * 180) / Math.PI;
    const transform = `translate(${tip.x} ${tip.y}) rotate(${angle})`;
    add(element, "path", { class: "head", d: "M0 0L-6 3.5V-3.5Z", transform });
  }

  function draw() {
    const graph = layOut();
    const all = graph.nodes().map((key) => graph.node(key));
    const { width, height } = graph.graph();
    svg.replaceChildren();
    svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
    svg.style.width = `clamp(${width * SMALLEST_SCALE}px, 100%, ${width}px)`;
    const depth = (box) => ancestors(box.node).length;
    all.filter((box) => box.isGroup).sort((a, b) => depth(a) - depth(b)).forEach(drawBox);
    graph.edges().forEach((edge) => drawEdge(graph.edge(edge)));
    all.filter((box) => !box.isGroup).forEach(drawBox);
  }

  function scrollToCut() {
    const cut = svg.querySelector(".edge.cut")?.getBoundingClientRect();
    const canvas = svg.parentElement;
    const frame = canvas.getBoundingClientRect();
    const hidden = cut && (cut.bottom > frame.bottom || cut.right > frame.right);
    if (hidden) canvas.scrollBy(cut.x - frame.x - frame.width / 2, cut.y - frame.y - frame.height / 2);
  }

  openWhatMatters();
  draw();
  scrollToCut();
})();
