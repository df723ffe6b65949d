// Prints each collection's transcripts, as JSON. It runs only as bundle.ts builds it, in a process of its own.
import { current } from "../edges/current.ts";
import { collections } from "./collections.ts";
import { transcriptOf } from "./script.ts";

process.on("unhandledRejection", (error: Error) => current.fail(`nobody handles the error ${error}`));
const texts: Record<string, string> = {};
for (const [name, { scripts, channels }] of Object.entries(collections)) {
  const transcripts = [];
  for (const script of scripts) transcripts.push(await transcriptOf(script, channels));
  texts[name] = `${transcripts.join("\n\n")}\n`;
}
console.log(JSON.stringify(texts));
