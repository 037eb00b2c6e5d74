// Small tools for the document.

export const byId = (id) => document.getElementById(id);
export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

// Strings among the children become text nodes, never markup.
export function element(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function button(label, onClick, className = "") {
  const node = Object.assign(element("button", className, label), { type: "button" });
  node.addEventListener("click", onClick);
  return node;
}

// The same words again would be read aloud again, and would lose a selection.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Like `replaceChildren`, but a child that stays is not taken out, and so keeps its focus and any click in progress.
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

// Enter submits a box's form. On a touch screen it starts a line, since there is no Shift to hold.
export function submitOnEnter(box) {
  box.addEventListener("keydown", (event) => {
    const isComposing = event.isComposing || event.keyCode === 229; // Safari sets only the second
    const startsLine = event.shiftKey || (isTouchScreen() && !event.ctrlKey && !event.metaKey);
    if (event.key !== "Enter" || startsLine || isComposing) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Over plain HTTP from another machine, browsers offer only the older way.
  const [holder, focused] = [element("textarea", "", text), document.activeElement];
  document.body.append(holder);
  holder.select();
  const worked = document.execCommand("copy");
  holder.remove();
  focused.focus();
  if (!worked) throw new Error("the browser refused to copy");
}

export function copyButton(textNow) {
  const onClick = async ({ target }) => {
    target.textContent = await copy(textNow()).then(
      () => "Copied",
      () => "Not allowed",
    );
    setTimeout(() => (target.textContent = "Copy"), 1500);
  };
  return button("Copy", onClick, "copy quiet");
}

// Keeps the end of `content` in view as it grows, until the reader scrolls up. Returns a way to resume or to stop.
export function followEnd(scroller, content) {
  let [follows, isHeld, lastTop] = [true, false, 0];
  const toEnd = () => follows && !isHeld && scroller.scrollTo(0, scroller.scrollHeight);
  scroller.addEventListener("scroll", () => {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
    follows = isAtEnd || (follows && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  });
  // What is being clicked or selected must not slide from under the pointer.
  scroller.addEventListener("pointerdown", () => (isHeld = true));
  for (const type of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(type, () => (isHeld = false));
  const observer = new ResizeObserver(toEnd);
  for (const node of [scroller, content]) observer.observe(node);
  return (shouldFollow) => {
    follows = shouldFollow;
    toEnd();
    lastTop = scroller.scrollTop;
  };
}

// Makes a text area tall enough for its text, and its borders.
export function growToFit(box) {
  box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
}
