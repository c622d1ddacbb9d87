// Building the page. Strings only ever become text nodes, so a model's markup stays text.
export const $ = (selector) => document.querySelector(selector);

export function el(tag, props, ...children) {
  const node = Object.assign(document.createElement(tag), typeof props === "string" ? { className: props } : props);
  node.append(...children.filter(Boolean));
  return node;
}

export const pill = (tone, text) => el("span", `pill ${tone}`, text);

export function gauge(label, value, share, tone = "") {
  const fill = el("i", tone);
  fill.style.width = `${100 * share}%`;
  return el("div", "gauge", el("div", "heading", el("span", "", label), el("span", "", value)), el("div", "bar", fill));
}

// Brings a container to new content in place, so that focus, scrolling and a click in progress survive.
export function show(parent, wanted) {
  const old = [...parent.childNodes];
  const nodes = wanted.map((next, index) => {
    const twin = next.key ? old.find((node) => node.key === next.key) : old[index];
    if (!twin || twin.nodeName !== next.nodeName || twin.key !== next.key) return next;
    if (next.nodeType === Node.TEXT_NODE) {
      if (twin.data !== next.data) twin.data = next.data;
      return twin;
    }
    Object.assign(twin, { className: next.className, onclick: next.onclick, title: next.title });
    twin.style.width = next.style.width;
    show(twin, [...next.childNodes]);
    return twin;
  });
  for (const node of old) if (!nodes.includes(node)) node.remove();
  const focused = document.activeElement;
  nodes.forEach((node, index) => parent.childNodes[index] === node || parent.insertBefore(node, parent.childNodes[index] ?? null));
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
}
