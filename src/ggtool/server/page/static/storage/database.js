// The page's two databases in IndexedDB, which has far more room than the 5 MB of `localStorage`.
//
// "ggtool PATH", version 1:
//   images     a data URL for each id
// "ggtool PATH chats", version 1:
//   summaries  {id, title, updated, shown, system}: `shown` is a message of the branch in view, and `system` the
//              prompt from Settings that was last sent
//   messages   {chat, id, parent, role, content}, with `images` in a question, and `reasoning_content`, `model`,
//              `timings`, `note` and `leftOut` in a reply
//
// They are apart because a database cannot gain a store while a tab with an older page has it open.

// An id starts with the time at which it was made, which `parseInt` reads.
export const newId = () => `${Date.now()}-${Math.random().toString(36).slice(2)}`;

async function open(name, createStores) {
  const request = indexedDB.open(`ggtool ${location.pathname}${name}`, 1); // servers behind one proxy share an origin
  request.onupgradeneeded = () => createStores(request.result);
  await new Promise((resolve, reject) =>
    Object.assign(request, { onsuccess: resolve, onerror: () => reject(request.error) }),
  );
  request.result.onversionchange = () => request.result.close(); // for a later page that upgrades it
  return request.result;
}

// Each of `read` and `write` calls a function with the stores, by name, in one transaction that happens whole or not at
// all. If the function returns a request, they resolve to its result.
function database(name, createStores) {
  let opened;
  const transact = (mode) => async (act) => {
    const connection = await (opened ??= open(name, createStores));
    const names = [...connection.objectStoreNames];
    const transaction = connection.transaction(names, mode);
    const request = act(Object.fromEntries(names.map((each) => [each, transaction.objectStore(each)])));
    await new Promise((oncomplete, reject) =>
      Object.assign(transaction, { oncomplete, onabort: () => reject(transaction.error) }),
    );
    return request?.result;
  };
  return { read: transact("readonly"), write: transact("readwrite") };
}

export const imageDatabase = database("", (connection) => connection.createObjectStore("images"));

export const chatDatabase = database(" chats", (connection) => {
  connection.createObjectStore("summaries", { keyPath: "id" });
  const messages = connection.createObjectStore("messages", { keyPath: ["chat", "id"] });
  messages.createIndex("images", "images", { multiEntry: true });
});

// The keys of one chat's messages. An array sorts after every string.
export const keysOf = (chat) => IDBKeyRange.bound([chat], [chat, []]);
