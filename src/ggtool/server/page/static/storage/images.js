// The images of messages, by id. Several messages may share one.

import { element } from "../dom.js";
import { chatDatabase, imageDatabase, newId } from "./database.js";

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const MAX_BYTES = 2 << 20; // of one that is sent as it is: every request carries all of the chat's
const MAX_PIXELS = 4096 * 32 * 32; // of the others. By default the server uses no more
const STRAY_MS = 30 * 24 * 3600 * 1000; // until then an image may belong to the unsent message of another tab
const urls = new Map();

export const imagesIn = (messages) => messages.flatMap(({ images = [] }) => images);

function asJpeg(bitmap) {
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.floor(side * scale)));
  const canvas = Object.assign(element("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

async function dataUrlOf(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size > MAX_BYTES || !SENT_AS_THEY_ARE.includes(file.type)) return asJpeg(bitmap);
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

// Takes a file or a data URL. Returns its id at once, so that a message can be sent while its images are being read.
export function keepImage(source) {
  const id = newId();
  urls.set(id, source instanceof Blob ? dataUrlOf(source).catch(() => undefined) : Promise.resolve(source));
  storeImage(id).catch(() => {}); // saving its message tries again, and reports a failure
  return id;
}

// Resolves to a data URL, or to undefined if the file was no image or is no longer stored.
export function urlOf(id) {
  if (!urls.has(id))
    urls.set(
      id,
      imageDatabase.read(({ images }) => images.get(id)).catch(() => undefined),
    );
  return urls.get(id);
}

export async function storeImage(id) {
  const url = await urlOf(id);
  if (!url) return;
  await imageDatabase.write(({ images }) => {
    images.count(id).onsuccess = ({ target }) => target.result || images.put(url, id);
  });
}

// Deletes those that no stored message has.
export async function forgetImages(ids) {
  for (const id of ids) {
    const nUses = await chatDatabase.read(({ messages }) => messages.index("images").count(id));
    if (!nUses) await imageDatabase.write(({ images }) => images.delete(id));
  }
}

// Deletes those that closed tabs attached and never sent.
export async function forgetStrayImages(kept) {
  const ids = await imageDatabase.read(({ images }) => images.getAllKeys());
  await forgetImages(ids.filter((id) => !kept.includes(id) && Date.now() - parseInt(id) > STRAY_MS));
}

export function thumbnail(id) {
  const image = Object.assign(element("img"), { alt: "An image" });
  urlOf(id).then((src) => Object.assign(image, src ? { src } : { alt: "An image that is no longer stored" }));
  return image;
}
