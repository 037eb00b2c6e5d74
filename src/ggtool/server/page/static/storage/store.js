// The small things that the browser remembers: `tab` until this tab closes, and `browser` for good.

const VERSION = 1;

function storeIn(storage) {
  const keyOf = (name) => `ggtool ${location.pathname} ${name}`; // servers behind one proxy share an origin
  return {
    get(name) {
      try {
        const stored = JSON.parse(window[storage].getItem(keyOf(name)));
        return stored?.version === VERSION ? stored.value : undefined;
      } catch {
        return undefined;
      }
    },
    // Returns false if the storage is full or forbidden.
    set(name, value) {
      try {
        window[storage].setItem(keyOf(name), JSON.stringify({ version: VERSION, value }));
        return true;
      } catch {
        return false;
      }
    },
    remove: (name) => window[storage].removeItem(keyOf(name)),
  };
}

export const tab = storeIn("sessionStorage");
export const browser = storeIn("localStorage");
