// Runs in the guest: mount-anew PATH CONTEXT OPTIONS. An empty CONTEXT is none, and OPTIONS is JSON.
import { mountAnew } from "../../../src/platform/tree/remount.ts";

const [path = "", context, options = "{}"] = process.argv.slice(2);
mountAnew(path, context || undefined, JSON.parse(options)).catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
