import { type FSWatcher, watch } from "node:fs";

/** A socket's name appears at bind(2), a moment before it takes connections. */
const listenMs = 50;

/**
 * Calls `listener` when a name in `directory` comes or goes, and once more a moment later. Gives nothing if the
 * directory is missing or the node is out of inotify instances. The check of every second is then all there is.
 */
export function onNewNames(
  directory: string,
  listener: (name: string | null) => void,
): FSWatcher | undefined {
  try {
    return watch(directory, (event, name) => {
      if (event !== "rename") return;
      listener(name);
      setTimeout(listener, listenMs, name).unref();
    }).on("error", () => {});
  } catch {
    return undefined;
  }
}
