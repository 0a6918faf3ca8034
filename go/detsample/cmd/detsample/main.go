// SPDX-License-Identifier: Apache-2.0

// Command detsample validates answers with no Python, model or GPU.
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"detsample"
	"detsample/internal/secp256k1"
)

const usage = `Usage:
  detsample verify FILE        print the Stage 1 verdict on {"request", "response"}
  detsample conformance FILE   run a file of conformance vectors

FILE may be - for standard input.
verify exits 0 for honest, 1 for fraud and 3 for inconclusive.
conformance exits 0 if every vector passes, and 1 if not.
Both exit 2 for a wrong call or input that they cannot use.
`

const (
	exitPassed = iota
	exitFailed
	exitWrongCall
	exitInconclusive
)

var commands = map[string]func(input []byte, stdout io.Writer) (int, error){
	"verify":      verify,
	"conformance": conformance,
}

const notChecked = "Stage 1 passed. The model, the prompt and the delivered text were not checked."

func main() { os.Exit(run(os.Args[1:], os.Stdin, os.Stdout, os.Stderr)) }

func run(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	for _, arg := range args {
		if arg == "-h" || arg == "--help" {
			fmt.Fprint(stdout, usage)
			return exitPassed
		}
		if arg == "--version" {
			fmt.Fprintln(stdout, "detsample, for contracts", detsample.Contract10, "and", detsample.Contract11)
			return exitPassed
		}
	}
	if len(args) != 2 || commands[args[0]] == nil {
		fmt.Fprint(stderr, usage)
		return exitWrongCall
	}
	var status int
	input, err := readInput(args[1], stdin)
	if err == nil {
		status, err = commands[args[0]](input, stdout)
	}
	if err != nil {
		fmt.Fprintln(stderr, "detsample:", err)
		return exitWrongCall
	}
	if args[0] == "verify" && status == exitPassed {
		fmt.Fprintln(stderr, notChecked)
	}
	return status
}

// readInput never holds much more than the limit, whatever the source.
func readInput(path string, stdin io.Reader) ([]byte, error) {
	tooLarge := &detsample.LimitError{Limit: detsample.MaxBodyBytes, Unit: "bytes"}
	source, blockSize := stdin, int64(1<<20)
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		source = file
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() && info.Size() > 0 {
			if info.Size() > detsample.MaxBodyBytes {
				return nil, tooLarge
			}
			blockSize = info.Size() + 1
		}
	}
	var blocks [][]byte
	for size := 0; size <= detsample.MaxBodyBytes; {
		block := make([]byte, blockSize)
		n, err := io.ReadFull(source, block)
		blocks, size = append(blocks, block[:n]), size+n
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			if len(blocks) == 1 {
				return blocks[0], nil
			}
			return bytes.Join(blocks, nil), nil
		}
		if err != nil {
			return nil, err
		}
	}
	return nil, tooLarge
}

func verify(body []byte, stdout io.Writer) (int, error) {
	result, err := detsample.Validate(body, secp256k1.Verify)
	if err != nil {
		return 0, err
	}
	status := exitInconclusive
	switch result.Verdict {
	case detsample.Honest:
		status = exitPassed
	case detsample.Fraud:
		status = exitFailed
	}
	return status, json.NewEncoder(stdout).Encode(result)
}
