// Runs in the guest: mount-anew PATH CONTEXT OPTIONS. An empty CONTEXT is none, and OPTIONS is JSON.
// With PATH alone it mends the mount, and prints its state.
import { mendMount } from "../../../src/platform/tree/mount-points.ts";
import { mountAnew } from "../../../src/platform/tree/remount.ts";

const [path = "", context, options = "{}"] = process.argv.slice(2);
const work =
  context === undefined
    ? mendMount(path).then(console.log)
    : mountAnew(path, context || undefined, JSON.parse(options));
work.catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
