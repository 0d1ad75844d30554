"use strict";
// Builds elements, and changes the page in place to match them. Every text becomes a text node, so
// no name is ever read as markup.
//
// A view builds all of its elements each time, and most are thrown away once those on the page
// match them. So a handler must find elements through its event, and not through its closure.

/** Replaces characters that would hide or reorder the text around them. */
const visible = (text) => String(text).replace(/(?!\n)[\p{Cc}\p{Bidi_Control}]/gu, "\ufffd");

/** What an element has besides attributes: `{key, paint, tip, handlers}`. */
const extras = new WeakMap();

const dispatch = (event) => extras.get(event.currentTarget).handlers[event.type]?.(event);

function setExtras(element, its) {
  extras.set(element, its);
  for (const type of Object.keys(its.handlers)) element.addEventListener(type, dispatch);
}

/**
 * `key` tells an element from its siblings when their order changes. `paint` is for `sized`, and
 * `tip` for `updateTip`. Any other function handles the event of its name.
 */
function fill(element, { key, paint, tip, style, ...properties }, children) {
  const handlers = {};
  for (const [name, value] of Object.entries(properties)) {
    if (typeof value === "function") handlers[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  setExtras(element, { key, paint, tip, handlers });
  Object.assign(element.style, style);
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child instanceof Node ? child : visible(child));
  }
  return element;
}

/** `h("a.b.c", {href}, ...children)`; the properties may be left out. */
function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const properties = rest[0]?.constructor === Object ? rest.shift() : {};
  return fill(document.createElement(tag), { class: classes.join(" ") || null, ...properties }, rest);
}

const svg = (tag, properties, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);

/** New text would drop a selection, so that is put back: on the same words, or else in the same place. */
function patchText(node, text) {
  if (node.data === text) return;
  const range = getSelection().isCollapsed ? null : getSelection().getRangeAt(0);
  const [beginsHere, endsHere] = [range?.startContainer === node, range?.endContainer === node];
  const [start, end] = [beginsHere ? range.startOffset : 0, endsHere ? range.endOffset : node.length];
  const selected = node.data.slice(start, end);
  const at = text.startsWith(selected, start) || !text.includes(selected) ? start : text.indexOf(selected);
  node.data = text;
  if (beginsHere) range.setStart(node, Math.min(at, text.length));
  if (endsHere) range.setEnd(node, Math.min(at + selected.length, text.length));
}

function patchAttributes(kept, fresh) {
  for (const name of new Set([...kept.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    // It is the reader who opens and closes `details`.
    if (name === "open" || value === kept.getAttribute(name)) continue;
    // The content security policy forbids a style as an attribute, and allows it as a property.
    if (name === "style") kept.style.cssText = fresh.style.cssText;
    else if (value == null) kept.removeAttribute(name);
    else kept.setAttribute(name, value);
  }
}

function patchNode(kept, fresh) {
  if (kept instanceof Text) return patchText(kept, fresh.data);
  const isField = kept instanceof HTMLInputElement && fresh.hasAttribute("value");
  // A new `value`, even as an attribute, would wipe a date that is half typed.
  if (isField && kept === document.activeElement) fresh.setAttribute("value", kept.getAttribute("value"));
  else if (isField) kept.value = fresh.value;
  patchAttributes(kept, fresh);
  setExtras(kept, extras.get(fresh));
  if (kept instanceof HTMLCanvasElement) {
    kept.getContext("2d").clearRect(0, 0, kept.width, kept.height);
    kept.getContext("2d").drawImage(fresh, 0, 0);
  }
  if (!extras.get(fresh).paint) patchChildren(kept, [...fresh.childNodes]);
}

/** Nodes with the same identity take each other's place, in their order. */
const identity = (node) =>
  node instanceof Element ? `${node.nodeName} ${extras.get(node)?.key ?? (node.id || node.getAttribute("class"))}` : node.nodeName;

const holdsFocusOrSelection = (node) => node.contains(document.activeElement) || node.contains(getSelection().anchorNode);

function patchChildren(parent, freshNodes) {
  const unused = Map.groupBy(parent.childNodes, identity);
  const wanted = freshNodes.map((fresh) => {
    const kept = unused.get(identity(fresh))?.shift();
    if (kept) patchNode(kept, fresh);
    return kept ?? fresh;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    // A node that is moved loses the focus and the selection, so its siblings move around it.
    const stays = node === next ||
      (next && holdsFocusOrSelection(node) && next.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING);
    if (stays) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Makes the children of `parent` like `content`, and keeps every node that it can. */
const patch = (parent, content) => patchChildren(parent, [...h("div", [content]).childNodes]);

/** A box that `repaint` fills with `paint(width)`, once its width is known. */
const sized = (height, paint) => h("div.sized", { paint, style: { minHeight: `${height}px` } });

function repaint() {
  const boxes = [...document.querySelectorAll(".sized:not(details:not([open]) *)")].map((box) => [box, box.clientWidth]);
  for (const [box, width] of boxes) patch(box, extras.get(box).paint(width));
  updateTip();
}

function show(content) {
  patch(document.querySelector("main"), content);
  repaint();
}

addEventListener("resize", repaint);
document.addEventListener("toggle", repaint, { capture: true });
