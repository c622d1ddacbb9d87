// Views describe elements, and `show` makes the page match, keeping nodes so that focus and scroll survive.
const SVG = new Set(["svg", "rect", "title"]);
const LIVE = new Set(["value", "checked"]);

/** `props` is a class name, or attributes and `on...` handlers. Children that are strings stay text. */
export const el = (tag, props, ...children) => ({
  tag,
  props: typeof props === "string" ? { class: props } : props,
  children,
});

/** A view with no key is known by where it was written, so one that comes or goes moves no other. */
function keyed(views, within = "") {
  return views.flatMap((view, index) => {
    const position = `${within}.${index}`;
    if (Array.isArray(view)) return keyed(view, position);
    return view || view === 0 ? [{ key: `${view.tag ?? "text"} ${view.props?.key ?? position}`, view }] : [];
  });
}

export function show(parent, views) {
  const wanted = new Map(keyed(views).map(({ key, view }) => [key, view]));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    if (wanted.has(node.viewKey)) kept.set(node.viewKey, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, view] of wanted) {
    const node = kept.get(key) ?? Object.assign(create(view), { viewKey: key });
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    update(node, view);
  }
}

function create({ tag }) {
  if (!tag) return document.createTextNode("");
  return SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
}

/** Text that has only grown is added to, so that a selection in it stays. */
function updateText(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

function update(node, view) {
  if (!view.tag) {
    updateText(node, String(view));
    return;
  }
  const { key, html, place, ...props } = view.props;
  if (html === undefined) show(node, view.children);
  else if (node.html !== html) node.innerHTML = html; // Only ever the gateway's rendered Markdown.
  node.html = html;
  node.place = place;
  for (const name of Object.keys({ ...node.props, ...props })) {
    const value = props[name];
    // A handler's result is dropped, because the browser takes `false` to cancel the key or the click.
    if (name.startsWith("on")) node[name] = value ? (event) => void value(event) : null;
    else if (LIVE.has(name) && "form" in node) {
      if (String(node[name]) !== String(value)) node[name] = value;
    } else if (value === node.props?.[name]) continue;
    else if (value === undefined || value === null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  node.props = props;
}
