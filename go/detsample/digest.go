// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"bufio"
	"crypto/sha256"
	"encoding/binary"
	"strconv"

	"detsample/internal/jsondoc"
)

// DigestDomain is the first string that a digest covers.
const DigestDomain = "vllm-verifiable-answer-v1"

// Digest returns the hash that a node signs, given a chat completion, the JSON
// list of its chunks, or any other response that Validate takes.
func Digest(response []byte) (digest [sha256.Size]byte, err error) {
	value, err := jsondoc.Parse(response)
	if err != nil {
		return digest, err
	}
	a, err := readAnswer(value)
	if err != nil {
		return digest, err
	}
	return a.digest(), nil
}

func (a *answer) digest() (digest [sha256.Size]byte) {
	hash := sha256.New()
	out := digestWriter{bufio.NewWriter(hash)}
	art := &a.artifact
	out.strings(DigestDomain, art.contract.version, art.seedDomain, art.inferenceID, art.seed, art.model, art.promptSHA256)
	out.pairs(art.sampling)
	out.pairs(art.setup)
	out.count(int64(len(art.positions)))
	for _, position := range art.positions {
		out.strings(position.token)
		out.pairs(position.listing)
	}
	out.strings(string(a.content), string(a.reasoning))
	out.count(int64(len(a.toolCalls)))
	for _, call := range a.toolCalls {
		out.strings(string(call.name), string(call.arguments))
	}
	out.strings(a.finishReason)
	out.count(a.usage.prompt)
	out.count(a.usage.completion)
	out.count(a.usage.total)
	out.Flush()
	hash.Sum(digest[:0])
	return digest
}

// digestWriter writes to a hash, which never fails.
type digestWriter struct{ *bufio.Writer }

func (w digestWriter) strings(texts ...string) {
	for _, text := range texts {
		w.Write(binary.BigEndian.AppendUint32(w.AvailableBuffer(), uint32(len(text))))
		w.WriteString(text)
	}
}

func (w digestWriter) count(n int64) { w.strings(strconv.FormatInt(n, 10)) }

func (w digestWriter) pairs(entries []entry) {
	w.count(int64(len(entries)))
	for _, e := range entries {
		w.strings(e.key, e.value)
	}
}
