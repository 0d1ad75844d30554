// The tooltip. It is worked out again after each update, so it tells of what is under the pointer now.

let pointer = null;

/** Shows what the `tip(x, y)` of the element under the pointer gives. */
function updateTip() {
  let element = pointer && document.elementFromPoint(pointer.x, pointer.y);
  while (element && !extras.get(element)?.tip) element = element.parentElement;
  const box = element?.getBoundingClientRect();
  const text = element && extras.get(element).tip(pointer.x - box.left, pointer.y - box.top);
  const side = ({ x }) => (x > innerWidth / 2 ? { right: `${innerWidth - x + 6}px` } : { left: `${x + 14}px` });
  patch(document.getElementById("tip"), text && h("div.tip", { style: { top: `${pointer.y + 14}px`, ...side(pointer) } }, text));
}

function movePointer(to) {
  pointer = to;
  updateTip();
}

for (const type of ["pointermove", "pointerdown"]) {
  addEventListener(type, ({ clientX: x, clientY: y, pointerType }) => movePointer({ x, y, isFinger: pointerType === "touch" }));
}
// A finger leaves as soon as it is lifted, which is when its tooltip can be read.
document.documentElement.addEventListener("pointerleave", () => pointer?.isFinger || movePointer(null));
addEventListener("pointercancel", () => movePointer(null));
addEventListener("scroll", () => movePointer(pointer?.isFinger ? null : pointer));
