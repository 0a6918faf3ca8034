// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"io"
	"strconv"

	"detsample/internal/jsondoc"
)

// DigestDomain is the first string that a digest covers.
const DigestDomain = "vllm-verifiable-answer-v1"

const choicesDigestDomain = "vllm-verifiable-choices-v1"

// Digest returns the hash that a node signs, given a chat completion with one choice,
// the JSON list of its chunks, or any other form of these that Validate takes.
func Digest(response []byte) (digest [sha256.Size]byte, err error) {
	answers, err := readChat(response)
	if err != nil {
		return digest, err
	}
	return digestOf(answers...), nil
}

// DigestPreimage returns the bytes whose SHA-256 is the Digest, for a key that hashes
// what it signs.
func DigestPreimage(response []byte) ([]byte, error) { return preimageOf(readChat(response)) }

// PreimageOf is DigestPreimage for any route and any n. It takes a body of Validate.
func PreimageOf(body []byte) ([]byte, error) {
	c, err := parseCase(body)
	if err != nil {
		return nil, err
	}
	return preimageOf(readAnswers(c.response, c.request.route, c.request.n))
}

func readChat(response []byte) ([]*answer, error) {
	value, err := jsondoc.Parse(response)
	if err != nil {
		return nil, err
	}
	return readAnswers(value, chatRoute, 1)
}

func preimageOf(answers []*answer, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	var preimage bytes.Buffer
	writePreimage(&preimage, answers)
	return preimage.Bytes(), nil
}

func digestOf(answers ...*answer) (digest [sha256.Size]byte) {
	hash := sha256.New()
	writePreimage(hash, answers)
	hash.Sum(digest[:0])
	return digest
}

func writePreimage(to io.Writer, answers []*answer) {
	out := digestWriter{bufio.NewWriter(to)}
	defer out.Flush()
	if len(answers) == 1 {
		out.answer(answers[0])
		return
	}
	out.strings(choicesDigestDomain, strconv.Itoa(len(answers)))
	for _, a := range answers {
		digest := digestOf(a)
		out.strings(hex.EncodeToString(digest[:]))
	}
}

func (out digestWriter) answer(a *answer) {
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
}

// digestWriter writes to a hash or a buffer, which never fail.
type digestWriter struct{ *bufio.Writer }

func (out digestWriter) strings(texts ...string) {
	for _, text := range texts {
		out.Write(binary.BigEndian.AppendUint32(out.AvailableBuffer(), uint32(len(text))))
		out.WriteString(text)
	}
}

func (out digestWriter) count(n int64) { out.strings(strconv.FormatInt(n, 10)) }

func (out digestWriter) pairs(entries []entry) {
	out.count(int64(len(entries)))
	for _, e := range entries {
		out.strings(e.key, e.value)
	}
}
