// What the `openai` package for Node expects of a server, on the dictated model. It prints 1 if all of it holds.

import assert from 'node:assert/strict';
import OpenAI from 'openai';

const [client, model, text] = [new OpenAI({ maxRetries: 0 }), 'trained', 'It is café weather. STOP here.'];
const asking = (content, more) => ({ model, messages: [{ role: 'user', content }], ...more });
const parameters = { type: 'object', properties: { city: { enum: ['Oslo', 'Lima'] } }, required: ['city'], additionalProperties: false };

assert.equal((await client.chat.completions.create(asking('Hello', { stop: 'STOP' }))).choices[0].message.content, text.slice(0, 20));
assert.equal((await client.chat.completions.create(asking('ponder'))).choices[0].message.reasoning_content, 'Hm, well.');
assert.equal(await client.chat.completions.stream(asking('Hello')).finalContent(), text);
const format = { type: 'json_schema', json_schema: { name: 'place', schema: parameters } };
assert.match((await client.chat.completions.parse(asking('Hello', { response_format: format }))).choices[0].message.parsed.city, /Oslo|Lima/);

for (const stream of [false, true]) {
  const cities = [];
  const weather = { name: 'weather', parameters, parse: JSON.parse, function: ({ city }) => cities.push(city) };
  const runner = client.chat.completions.runTools(asking('The weather?', { stream, tools: [{ type: 'function', function: weather }] }));
  assert.deepEqual([await runner.finalContent(), cities], [text, ['Oslo', 'Lima']]);
}

const [input, tools] = [[{ role: 'user', content: 'The weather?' }], [{ type: 'function', name: 'weather', parameters }]];
const first = await client.responses.stream({ model, input, tools }).finalResponse();
const calls = first.output.filter((item) => item.type === 'function_call');
// This writes 2.0 as 2.
calls.forEach((call) => (call.arguments = JSON.stringify(JSON.parse(call.arguments))));
const results = calls.map(({ call_id }) => ({ type: 'function_call_output', call_id, output: 'Sun' }));
const second = await client.responses.create({ model, tools, input: [...input, ...first.output, ...results] });
assert.deepEqual([calls.length, second.output_text], [2, text]);
assert.ok(second.usage.input_tokens - first.usage.total_tokens < 50);

await assert.rejects(client.chat.completions.create(asking('long '.repeat(3000))), { status: 400, code: 'context_length_exceeded' });
await assert.rejects(client.withOptions({ apiKey: 'wrong' }).models.list(), OpenAI.AuthenticationError);
console.log(1);
